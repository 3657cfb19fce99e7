//! Reads a large hash, set or sorted set with a cursor.

use super::paged_read::{CommandReply, PagedRead, ReadError};
use crate::source::commands::Command;
use crate::source::row_batch::{ReplyLayout, RowBatch, RowRange};

/// Reads all members with `scan_command`, whose items have `layout`.
///
/// A cursor stays valid for the lifetime of the server process, whatever happens to the key, so a member that no page
/// contains was absent at some instant. If the key leaves the node, the reply is a redirect and the read restarts.
pub async fn read_members(
    read: &mut PagedRead<'_>,
    scan_command: Command,
    layout: ReplyLayout,
    expires_at: Option<i64>,
) -> Result<(), ReadError> {
    let key = read.key;
    let mut cursor = b"0".to_vec();
    let mut is_first = true;
    loop {
        let count = read.page_size.to_string();
        // The reply is `[cursor, [item, …]]`.
        let reply = read.request_page(scan_command, &[key, &cursor, b"COUNT", count.as_bytes()]).await?;
        let Some(CommandReply { replies, index }) = reply else { continue };
        replies.get_bytes(index + 1).clone_into(&mut cursor);
        let items = replies.get_element_range(index + 2);
        let is_last = cursor == b"0";
        // A node that has lost its migration marker returns an empty page instead of a redirect for a moved key.
        if is_last
            && items.is_empty()
            && !read.batch.options.asking
            && read.router.find_importing_node(key, read.node_index).is_some()
        {
            return Err(ReadError::KeyChanged);
        }
        let row_count = if layout == ReplyLayout::Set { items.len() } else { items.len() / 2 };
        read.adjust_page_size(row_count, replies.size_bytes());
        let rows = RowRange { layout, items, expires_at, is_first, is_last };
        read.send_page(RowBatch { replies, ..RowBatch::default() }, rows).await?;
        if is_last {
            return Ok(());
        }
        is_first = false;
    }
}
