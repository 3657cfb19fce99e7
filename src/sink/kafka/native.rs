//! The producer operations of librdkafka that the rdkafka crate does not wrap.

use std::ffi::CStr;
use std::ptr::{NonNull, null_mut};
use std::time::Duration;

use rdkafka::bindings as sys;
use rdkafka::client::NativeClient;
use rdkafka::error::RDKafkaErrorCode;

/// A record key and its value, which is `None` for a tombstone.
pub type KeyValue<'a> = (&'a [u8], Option<&'a [u8]>);

/// Owns a librdkafka object, and destroys it when dropped.
pub struct OwnedPointer<T> {
    pointer: NonNull<T>,
    destructor: unsafe extern "C" fn(*mut T),
}

impl<T> OwnedPointer<T> {
    /// A null `pointer` is reported as a timeout, which is its meaning as the result of a poll.
    pub fn new(pointer: *mut T, destructor: unsafe extern "C" fn(*mut T)) -> Result<Self, RDKafkaErrorCode> {
        let pointer = NonNull::new(pointer).ok_or(RDKafkaErrorCode::OperationTimedOut)?;
        Ok(Self { pointer, destructor })
    }

    pub fn as_ptr(&self) -> *mut T {
        self.pointer.as_ptr()
    }
}

impl<T> Drop for OwnedPointer<T> {
    fn drop(&mut self) {
        // SAFETY: each call of `new` pairs a new object with its own destructor, and this is the object's only owner.
        unsafe { (self.destructor)(self.as_ptr()) }
    }
}

/// Sends the queued records immediately and waits for their acknowledgements. Returns whether the queue is empty.
///
/// Another thread must be polling the producer. The crate's own `flush` sleeps in steps of 100 ms.
pub fn flush(producer: &NativeClient, timeout: Duration) -> bool {
    // SAFETY: the client is alive while it is borrowed, and librdkafka's functions are thread-safe.
    let code = unsafe { sys::rd_kafka_flush(producer.ptr(), timeout.as_millis() as i32) };
    RDKafkaErrorCode::from(code) == RDKafkaErrorCode::NoError
}

/// Queues records for one partition, with one topic lookup and one lock for all of them. Returns the number of
/// leading records that were queued before the queue was full. The producer's `DeliveryOpaque` must be `()`.
pub fn produce_batch(
    producer: &NativeClient,
    topic: &CStr,
    partition: i32,
    records: &[KeyValue<'_>],
) -> Result<usize, RDKafkaErrorCode> {
    let build_message = |&(key, value): &KeyValue<'_>| sys::rd_kafka_message_t {
        err: sys::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR,
        rkt: null_mut(),
        partition,
        payload: value.map_or(null_mut(), |value| value.as_ptr().cast_mut().cast()),
        len: value.map_or(0, <[u8]>::len),
        key: key.as_ptr().cast_mut().cast(),
        key_len: key.len(),
        offset: 0,
        _private: null_mut(),
    };
    let mut messages: Vec<_> = records.iter().map(build_message).collect();
    // SAFETY: the client is borrowed, and the topic handle is dropped before the borrow ends. With the COPY flag the
    // keys and values, which `records` borrows, are only read, and only during the call.
    let queued_count = unsafe {
        let topic_handle = sys::rd_kafka_topic_new(producer.ptr(), topic.as_ptr(), null_mut());
        let topic_handle = OwnedPointer::new(topic_handle, sys::rd_kafka_topic_destroy)?;
        sys::rd_kafka_produce_batch(
            topic_handle.as_ptr(),
            partition,
            sys::RD_KAFKA_MSG_F_COPY,
            messages.as_mut_ptr(),
            messages.len() as i32,
        )
    } as usize;
    if queued_count == messages.len() {
        return Ok(queued_count);
    }
    // A full queue fails all remaining messages. Any other error fails one message or all, so the count of queued
    // messages would not describe a prefix.
    for message in &messages {
        match RDKafkaErrorCode::from(message.err) {
            RDKafkaErrorCode::NoError | RDKafkaErrorCode::QueueFull => {}
            code => return Err(code),
        }
    }
    Ok(queued_count)
}
