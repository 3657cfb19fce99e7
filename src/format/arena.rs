//! Memory for the text that a row needs in addition to its stored bytes, such as a decompressed value.

use std::cell::{Cell, RefCell};

use bumpalo::Bump;

use super::decode::Decompressors;
use super::error::{BadRow, RowResult};
use super::stored::MAX_VALUE_BYTES;

/// Allows a value of the maximum size to pass through every stage: decompression, decoding, rewriting and unescaping.
const MAX_STORED_BYTES: usize = 4 * MAX_VALUE_BYTES;

/// Its memory is reused for the next row. A row of plain JSON does not use it.
#[derive(Default)]
pub struct RowArena {
    bump: Bump,
    buffer: Cell<Vec<u8>>,
    stored_bytes: Cell<usize>,
    pub decompressors: RefCell<Decompressors>,
}

impl RowArena {
    /// Frees everything that was allocated for the previous row.
    #[inline(always)]
    pub fn reset(&mut self) {
        self.bump.reset();
        self.stored_bytes.set(0);
    }

    pub fn bump(&self) -> &Bump {
        &self.bump
    }

    /// Returns a copy of the text that `write` appends to an empty buffer.
    pub fn store_text(&self, write: impl FnOnce(&mut Vec<u8>) -> RowResult<()>) -> RowResult<&[u8]> {
        let mut buffer = self.buffer.take();
        buffer.clear();
        let result = write(&mut buffer).and_then(|()| {
            self.stored_bytes.update(|stored_bytes| stored_bytes + buffer.len());
            if self.stored_bytes.get() > MAX_STORED_BYTES {
                return Err(BadRow::new(b"", format_size_error()));
            }
            Ok(&*self.bump.alloc_slice_copy(&buffer))
        });
        self.buffer.set(buffer);
        result
    }
}

pub fn format_size_error() -> String {
    format!("the decoded value exceeds the limit of {} MiB", MAX_VALUE_BYTES >> 20)
}
