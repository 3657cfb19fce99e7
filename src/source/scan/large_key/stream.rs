//! Reads a Redis stream that has more than one page of new entries, or that has to be read from its beginning again.

use super::paged_read::{CommandReply, PagedRead, ReadError};
use crate::source::commands::{XINFO_STREAM, XRANGE};
use crate::source::row_batch::{ReadResult, ReplyLayout, RowBatch, RowRange};
use crate::source::stream::{StreamInfo, StreamPage, XrangeReply};

pub async fn read_stream(read: &mut PagedRead<'_>, expires_at: Option<i64>) -> Result<(), ReadError> {
    let key = read.key;
    let dataset_id = read.get_node().fingerprint.dataset_id;
    let mut stream_read = read.router.state.start_stream_read(read.batch, key);
    let mut is_first = true;
    let mut info = query_info(read).await?;
    loop {
        let start_id = stream_read.format_start_id();
        let count = read.page_size.to_string();
        let reply = read.request_page(XRANGE, &[key, start_id.as_bytes(), b"+", b"COUNT", count.as_bytes()]).await?;
        let Some(CommandReply { replies, index }) = reply else { continue };
        let entries = XrangeReply { replies: &replies, index, requested_count: read.page_size, dataset_id };
        let Some(StreamPage { items, progress, is_last }) = stream_read.advance(&info, entries) else {
            // An entry may have been removed between XINFO and XRANGE, so the mismatch needs an XINFO that follows it.
            info = query_info(read).await?;
            continue;
        };
        read.adjust_page_size(replies.get_element_range(index).len(), replies.size_bytes());
        let page = RowBatch { replies, stream_progress: vec![progress], ..RowBatch::default() };
        let rows = RowRange { layout: ReplyLayout::Stream { progress_index: 0 }, items, expires_at, is_first, is_last };
        // Stream entries never get tombstones, so the last page needs no dataset check.
        read.send_result(page, ReadResult::Rows(rows)).await;
        if is_last {
            return Ok(());
        }
        is_first = false;
    }
}

async fn query_info(read: &mut PagedRead<'_>) -> Result<StreamInfo, ReadError> {
    let reply = read.execute_command(XINFO_STREAM, &[read.key]).await?;
    Ok(StreamInfo::parse(&reply.replies, reply.index))
}
