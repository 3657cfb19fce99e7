//! Decompresses a value, up to [`MAX_VALUE_BYTES`].

use std::io::Read;

use flate2::{Decompress, FlushDecompress, Status};
use zstd_safe::{DCtx, InBuffer, OutBuffer, ResetDirective};

use super::input::{DecodeError, DecodeResult, Input, TRUNCATED};
use crate::format::spec::Compression;
use crate::format::stored::MAX_VALUE_BYTES;

const CORRUPT: DecodeError = DecodeError::Invalid("the compressed data is corrupt");
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const SNAPPY_FRAME_MAGIC: &[u8] = b"\xff\x06\0\0sNaPpY";
/// The magic number is followed by two versions of four bytes each.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_BYTES: usize = 16;
/// Neither an LZ4 block nor a Snappy block expands more than this.
const MAX_BLOCK_RATIO: usize = 255;

/// The layout of a compressed value.
#[derive(Clone, Copy, PartialEq)]
pub enum Container {
    Gzip,
    Zlib,
    Zstd,
    Lz4Frame,
    /// A block after its decompressed size in four bytes: little-endian from Python, big-endian from Redisson.
    Lz4Block {
        size_bytes: usize,
    },
    SnappyFrame,
    /// The stream format of snappy-java.
    SnappyXerial,
    SnappyBlock,
}

/// Returns `None` if `stored` lacks the header of `compression`.
pub fn identify_container(compression: Compression, stored: &[u8]) -> Option<Container> {
    match (compression, stored) {
        (Compression::Gzip, _) => stored.starts_with(GZIP_MAGIC).then_some(Container::Gzip),
        (Compression::Zlib, &[method, flags, ..]) => {
            (method & 0x8f == 8 && u16::from_be_bytes([method, flags]).is_multiple_of(31)).then_some(Container::Zlib)
        }
        (Compression::Zstd, [0x28, 0xb5, 0x2f, 0xfd, ..]) => Some(Container::Zstd),
        (Compression::Lz4, [0x04, 0x22, 0x4d, 0x18, ..]) => Some(Container::Lz4Frame),
        (Compression::Lz4, &[a, b, c, d, _, ..]) => {
            let sizes = [u32::from_le_bytes([a, b, c, d]), u32::from_be_bytes([a, b, c, d])].map(|size| size as usize);
            // A block is never much larger than its content, which excludes the wrong byte order if both are small.
            let min_size_bytes = (stored.len() - stored.len() / MAX_BLOCK_RATIO).saturating_sub(20);
            let plausible_sizes = min_size_bytes..=MAX_VALUE_BYTES.min(stored.len() * MAX_BLOCK_RATIO);
            let size_bytes = sizes.into_iter().filter(|size_bytes| plausible_sizes.contains(size_bytes)).max()?;
            Some(Container::Lz4Block { size_bytes })
        }
        (Compression::Snappy, _) if stored.starts_with(SNAPPY_FRAME_MAGIC) => Some(Container::SnappyFrame),
        (Compression::Snappy, _) if stored.starts_with(XERIAL_MAGIC) => Some(Container::SnappyXerial),
        (Compression::Snappy, [_, ..]) => Some(Container::SnappyBlock),
        (Compression::Zlib | Compression::Zstd | Compression::Lz4 | Compression::Snappy, _) => None,
    }
}

impl Container {
    /// Returns whether `stored`, which cannot be decompressed, may have the header by chance, as the text `80` does.
    pub fn may_be_uncompressed(self, stored: &[u8]) -> bool {
        match self {
            Self::Zlib => str::from_utf8(stored).is_ok() && !stored.iter().any(|&byte| byte < b'\t'),
            Self::Lz4Block { .. } => true,
            Self::Gzip | Self::Zstd | Self::Lz4Frame | Self::SnappyFrame | Self::SnappyXerial | Self::SnappyBlock => {
                false
            }
        }
    }
}

/// The decompression contexts of one thread. Each is created at its first use.
#[derive(Default)]
pub struct Decompressors {
    zlib: Option<Decompress>,
    zstd: Option<DCtx<'static>>,
}

impl Decompressors {
    /// `out` must be empty.
    pub fn decompress(&mut self, container: Container, stored: &[u8], out: &mut Vec<u8>) -> DecodeResult<()> {
        match container {
            Container::Gzip => self.decompress_gzip(stored, out),
            Container::Zlib => {
                let mut input = Input { rest: stored };
                self.inflate(&mut input, true, out)?;
                input.expect_end()
            }
            Container::Zstd => self.decompress_zstd(stored, out),
            Container::Lz4Frame => read_to_limit(lz4_flex::frame::FrameDecoder::new(stored), out),
            Container::Lz4Block { size_bytes } => {
                let (prefix, block) = stored.split_first_chunk().ok_or(TRUNCATED)?;
                out.resize(size_bytes, 0);
                let written_bytes = lz4_flex::block::decompress_into(block, out).map_err(|_| CORRUPT)?;
                out.truncate(written_bytes);
                let sizes = [u32::from_le_bytes(*prefix), u32::from_be_bytes(*prefix)];
                if sizes.contains(&(written_bytes as u32)) { Ok(()) } else { Err(CORRUPT) }
            }
            Container::SnappyFrame => read_to_limit(snap::read::FrameDecoder::new(stored), out),
            Container::SnappyXerial => {
                let mut input = Input { rest: stored };
                input.read_bytes(XERIAL_HEADER_BYTES)?;
                while !input.rest.is_empty() {
                    let length = input.read_be_length::<4>()?;
                    decompress_snappy_block(input.read_bytes(length)?, out)?;
                }
                Ok(())
            }
            Container::SnappyBlock => decompress_snappy_block(stored, out),
        }
    }

    /// flate2's gzip reader allocates a context for each value, so it only gets values with optional header fields or
    /// several members.
    fn decompress_gzip(&mut self, stored: &[u8], out: &mut Vec<u8>) -> DecodeResult<()> {
        if let [_, _, 8, 0, _, _, _, _, _, _, rest @ ..] = stored {
            let mut input = Input { rest };
            self.inflate(&mut input, false, out)?;
            let mut checksum = flate2::Crc::new();
            checksum.update(out);
            if [input.read_array()?, input.read_array()?] != [checksum.sum(), checksum.amount()].map(u32::to_le_bytes) {
                return Err(CORRUPT);
            }
            if input.rest.is_empty() {
                return Ok(());
            }
            out.clear();
        }
        read_to_limit(flate2::bufread::MultiGzDecoder::new(stored), out)
    }

    fn inflate(&mut self, input: &mut Input<'_>, has_zlib_header: bool, out: &mut Vec<u8>) -> DecodeResult<()> {
        let context = self.zlib.get_or_insert_with(|| Decompress::new(has_zlib_header));
        context.reset(has_zlib_header);
        fill_to_limit(input.rest.len(), out, |output| {
            let (total_in, total_out) = (context.total_in(), context.total_out());
            let status = context.decompress(input.rest, output, FlushDecompress::None).map_err(|_| CORRUPT)?;
            input.read_bytes((context.total_in() - total_in) as usize)?;
            Ok(((context.total_out() - total_out) as usize, status == Status::StreamEnd))
        })
    }

    fn decompress_zstd(&mut self, stored: &[u8], out: &mut Vec<u8>) -> DecodeResult<()> {
        if let Ok(Some(size_bytes)) = zstd_safe::get_frame_content_size(stored)
            && size_bytes > MAX_VALUE_BYTES as u64
        {
            return Err(DecodeError::TooLarge);
        }
        let context = self.zstd.get_or_insert_with(DCtx::create);
        context.reset(ResetDirective::SessionOnly).map_err(|_| CORRUPT)?;
        let mut input = InBuffer::around(stored);
        fill_to_limit(stored.len(), out, |output| {
            let mut output = OutBuffer::around(output);
            loop {
                let is_frame_complete = context.decompress_stream(&mut output, &mut input).map_err(|_| CORRUPT)? == 0;
                if !is_frame_complete || input.pos() == stored.len() {
                    return Ok((output.pos(), is_frame_complete));
                }
            }
        })
    }
}

/// Calls `decompress` with ever larger buffers. It returns the number of bytes written, and whether the data has ended.
fn fill_to_limit(
    stored_bytes: usize,
    out: &mut Vec<u8>,
    mut decompress: impl FnMut(&mut [u8]) -> DecodeResult<(usize, bool)>,
) -> DecodeResult<()> {
    loop {
        let start = out.len();
        out.resize((start.max(stored_bytes) * 4 + 512).min(MAX_VALUE_BYTES + 1), 0);
        let (written_bytes, is_complete) = decompress(&mut out[start..])?;
        out.truncate(start + written_bytes);
        match (is_complete, written_bytes) {
            _ if out.len() > MAX_VALUE_BYTES => return Err(DecodeError::TooLarge),
            (true, _) => return Ok(()),
            (false, 0) => return Err(TRUNCATED),
            (false, _) => {}
        }
    }
}

fn read_to_limit(decoder: impl Read, out: &mut Vec<u8>) -> DecodeResult<()> {
    decoder.take(MAX_VALUE_BYTES as u64 + 1).read_to_end(out).map_err(|_| CORRUPT)?;
    if out.len() > MAX_VALUE_BYTES { Err(DecodeError::TooLarge) } else { Ok(()) }
}

fn decompress_snappy_block(block: &[u8], out: &mut Vec<u8>) -> DecodeResult<()> {
    let start = out.len();
    let size_bytes = snap::raw::decompress_len(block).map_err(|_| CORRUPT)?;
    if size_bytes > block.len() * MAX_BLOCK_RATIO {
        return Err(CORRUPT);
    }
    if start + size_bytes > MAX_VALUE_BYTES {
        return Err(DecodeError::TooLarge);
    }
    out.resize(start + size_bytes, 0);
    snap::raw::Decoder::new().decompress(block, &mut out[start..]).map(|_| ()).map_err(|_| CORRUPT)
}
