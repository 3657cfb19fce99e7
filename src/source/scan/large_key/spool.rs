//! Holds the pages of a list between their read and their send: a few in memory, and the others in a temporary file.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Once;

use bytes::BytesMut;

use crate::error::{Error, Result};
use crate::redis::{Framer, Replies};

const MAX_MEMORY_BYTES: usize = 2 << 20;

enum Page {
    Memory(Replies),
    /// RESP strings in the file.
    File {
        offset: u64,
        size_bytes: usize,
        element_count: usize,
    },
}

/// A queue of pages. Each item of a page is one element.
#[derive(Default)]
pub struct Spool {
    pages: VecDeque<Page>,
    memory_bytes: usize,
    /// It has no name, so it is deleted however the process ends.
    file: Option<File>,
    file_bytes: u64,
}

impl Spool {
    pub fn is_empty(&self) -> bool {
        self.pages.is_empty()
    }

    /// Adds the `elements` of `replies` as a page. It stays in memory if the file cannot be written.
    pub fn push_page(&mut self, replies: &Replies, elements: Range<usize>) {
        if elements.is_empty() {
            return;
        }
        let page = replies.slice(elements.clone());
        if self.memory_bytes + page.size_bytes() > MAX_MEMORY_BYTES {
            match self.write_page(&page) {
                Ok(page) => return self.pages.push_back(page),
                Err(error) => log_write_error(&error),
            }
        }
        self.memory_bytes += page.size_bytes();
        self.pages.push_back(Page::Memory(page));
    }

    fn write_page(&mut self, page: &Replies) -> io::Result<Page> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(tempfile::tempfile()?),
        };
        let bytes = page.encode_as_strings();
        let offset = self.file_bytes;
        file.write_all_at(&bytes, offset)?;
        self.file_bytes += bytes.len() as u64;
        Ok(Page::File { offset, size_bytes: bytes.len(), element_count: page.item_count() })
    }

    /// Removes the first page, or its first `max_element_count` elements.
    pub fn pop_page(&mut self, max_element_count: usize) -> Result<Option<Replies>> {
        let Some(page) = self.load_first_page()? else { return Ok(None) };
        let element_count = page.item_count();
        let mut parts = (0..element_count)
            .step_by(max_element_count)
            .map(|start| page.slice(start..element_count.min(start + max_element_count)));
        let first_part = parts.next();
        parts.rev().for_each(|part| self.pages.push_front(Page::Memory(part)));
        Ok(first_part)
    }

    fn load_first_page(&mut self) -> Result<Option<Replies>> {
        let (offset, size_bytes, element_count) = match self.pages.pop_front() {
            None => return Ok(None),
            Some(Page::Memory(page)) => return Ok(Some(page)),
            Some(Page::File { offset, size_bytes, element_count }) => (offset, size_bytes, element_count),
        };
        let build_error = |reason: &str| Error::fatal(format!("cannot read a list from its temporary file: {reason}"));
        let file = self.file.as_ref().expect("the page was written to the file");
        let mut bytes = BytesMut::zeroed(size_bytes);
        file.read_exact_at(&mut bytes, offset).map_err(|error| build_error(&error.to_string()))?;
        let page = Framer::default().frame(&mut bytes, element_count).ok().flatten();
        page.map(Some).ok_or_else(|| build_error("its content has changed"))
    }
}

fn log_write_error(error: &io::Error) {
    static LOG_ONCE: Once = Once::new();
    LOG_ONCE.call_once(|| {
        tracing::warn!(
            "cannot write a temporary file ({error}), so long lists are held in memory: set TMPDIR to a writable directory"
        );
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::test_replies::{encode_strings, parse_replies};

    #[test]
    fn pages_beyond_the_memory_limit_pass_through_the_file_in_order() {
        let elements = Vec::from_iter((0..8).map(|index| format!("{index}\r\n").repeat(200_000)));
        let mut spool = Spool::default();
        for element in &elements {
            spool.push_page(&parse_replies(&[encode_strings(&[element, ""])]), 1..3);
        }
        assert!(spool.memory_bytes <= MAX_MEMORY_BYTES && spool.file_bytes > 0);

        for element in &elements {
            let page = spool.pop_page(2).unwrap().unwrap();
            assert!((page.item_count(), page.get_bytes(0), page.get_bytes(1)) == (2, element.as_bytes(), b""));
        }
        assert!(spool.pop_page(2).unwrap().is_none());
    }
}
