//! Access to a job file and to the files that it refers to.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::limits::{MAX_INPUT_BYTES, format_input_size_error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileAccess {
    Enabled,
    /// Every path is treated as nonexistent, without a system call.
    Disabled,
}

impl FileAccess {
    pub fn is_file(self, path: &Path) -> bool {
        self == Self::Enabled && path.is_file()
    }

    /// Reads a text file without its byte order mark. Fails if it is larger than [`MAX_INPUT_BYTES`].
    pub fn read_text(self, path: &Path) -> io::Result<String> {
        if self == Self::Disabled {
            return Err(io::ErrorKind::NotFound.into());
        }
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_INPUT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() > MAX_INPUT_BYTES {
            return Err(io::Error::other(format_input_size_error()));
        }
        let (text, _encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        if is_malformed {
            return Err(io::Error::other("it is not valid UTF-8; save it as UTF-8"));
        }
        Ok(text.into_owned())
    }
}
