//! Admin requests that the rdkafka crate lacks, or whose results it returns without the broker's message.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char};
use std::fmt;
use std::ptr::{null, null_mut};

use rdkafka::bindings as sys;
use rdkafka::client::NativeClient;
use rdkafka::error::RDKafkaErrorCode;
use sys::rd_kafka_admin_op_t as Operation;

use super::config::REQUEST_TIMEOUT;
use super::native::OwnedPointer;
use super::topic::Topic;
use super::topic_config::NewTopic;

const TIMEOUT_MILLIS: i32 = REQUEST_TIMEOUT.as_millis() as i32;
/// The wait for a result exceeds the request timeout by this margin, so that librdkafka reports the timeout itself.
const POLL_MARGIN_MILLIS: i32 = 1000;

/// The error of a request, or of one topic in it.
#[derive(Debug, PartialEq)]
pub struct AdminError {
    pub code: RDKafkaErrorCode,
    /// The broker's explanation, which may be empty.
    pub reason: String,
}

impl From<RDKafkaErrorCode> for AdminError {
    fn from(code: RDKafkaErrorCode) -> Self {
        Self { code, reason: String::new() }
    }
}

impl fmt::Display for AdminError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.code)?;
        if self.reason.is_empty() { Ok(()) } else { write!(f, ": {}", self.reason.trim_end_matches('.')) }
    }
}

/// The options of one request, and the queue that receives its result.
struct AdminRequest<'a> {
    client: &'a NativeClient,
    options: OwnedPointer<sys::rd_kafka_AdminOptions_t>,
    queue: OwnedPointer<sys::rd_kafka_queue_t>,
}

impl<'a> AdminRequest<'a> {
    /// With `is_dry_run`, the brokers only validate the request.
    fn new(client: &'a NativeClient, operation: Operation, is_dry_run: bool) -> Result<Self, RDKafkaErrorCode> {
        // SAFETY: the client is borrowed, and `options` is not null. The buffer for an error text has the length 0, so
        // it is not written. A returned error object belongs to the caller, and is destroyed once. A setter fails
        // without an effect if `operation` does not have its option.
        unsafe {
            let options = sys::rd_kafka_AdminOptions_new(client.ptr(), operation);
            let options = OwnedPointer::new(options, sys::rd_kafka_AdminOptions_destroy)?;
            sys::rd_kafka_AdminOptions_set_request_timeout(options.as_ptr(), TIMEOUT_MILLIS, null_mut(), 0);
            sys::rd_kafka_AdminOptions_set_operation_timeout(options.as_ptr(), TIMEOUT_MILLIS, null_mut(), 0);
            sys::rd_kafka_AdminOptions_set_validate_only(options.as_ptr(), is_dry_run.into(), null_mut(), 0);
            destroy_error(sys::rd_kafka_AdminOptions_set_include_authorized_operations(options.as_ptr(), 1));
            let queue = OwnedPointer::new(sys::rd_kafka_queue_new(client.ptr()), sys::rd_kafka_queue_destroy)?;
            Ok(Self { client, options, queue })
        }
    }

    /// Returns the event with the result. An event without an error has the result type of the request's operation.
    fn wait_for_result(&self) -> Result<OwnedPointer<sys::rd_kafka_event_t>, RDKafkaErrorCode> {
        // SAFETY: the queue is alive, and `event` is not null.
        unsafe {
            let event = sys::rd_kafka_queue_poll(self.queue.as_ptr(), TIMEOUT_MILLIS + POLL_MARGIN_MILLIS);
            let event = OwnedPointer::new(event, sys::rd_kafka_event_destroy)?;
            match sys::rd_kafka_event_error(event.as_ptr()).into() {
                RDKafkaErrorCode::NoError => Ok(event),
                code => Err(code),
            }
        }
    }
}

/// Returns each topic or its error, by name. The topics have no configuration. The request creates no topic.
pub fn describe_topics<'a>(
    client: &NativeClient,
    names: impl IntoIterator<Item = &'a str>,
) -> Result<HashMap<String, Result<Topic, RDKafkaErrorCode>>, RDKafkaErrorCode> {
    let names: Vec<_> = names.into_iter().map(convert_topic_name).collect::<Result<_, _>>()?;
    let mut name_pointers: Vec<*const c_char> = names.iter().map(|name| name.as_ptr()).collect();
    let request = AdminRequest::new(client, Operation::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS, false)?;
    // SAFETY: the client is borrowed throughout, and the request copies the names and options. `event` owns all that
    // is read from the result, which is copied before `event` is dropped.
    unsafe {
        let topics = sys::rd_kafka_TopicCollection_of_topic_names(name_pointers.as_mut_ptr(), name_pointers.len());
        let topics = OwnedPointer::new(topics, sys::rd_kafka_TopicCollection_destroy)?;
        let AdminRequest { client, options, queue } = &request;
        sys::rd_kafka_DescribeTopics(client.ptr(), topics.as_ptr(), options.as_ptr(), queue.as_ptr());
        let event = request.wait_for_result()?;
        let mut description_count = 0;
        let result = sys::rd_kafka_event_DescribeTopics_result(event.as_ptr());
        let descriptions = sys::rd_kafka_DescribeTopics_result_topics(result, &raw mut description_count);
        let mut results = HashMap::new();
        for &description in borrow_slice(descriptions, description_count) {
            let name = copy_string(sys::rd_kafka_TopicDescription_name(description));
            results.insert(name.clone(), convert_description(name, description));
        }
        Ok(results)
    }
}

/// Returns the result of each topic, by name. The names must be distinct.
pub fn create_topics(
    client: &NativeClient,
    topics: &[NewTopic<'_>],
    is_dry_run: bool,
) -> Result<HashMap<String, Result<(), AdminError>>, RDKafkaErrorCode> {
    let native_topics: Vec<_> = topics.iter().map(convert_new_topic).collect::<Result<_, _>>()?;
    let mut pointers: Vec<_> = native_topics.iter().map(OwnedPointer::as_ptr).collect();
    let request = AdminRequest::new(client, Operation::RD_KAFKA_ADMIN_OP_CREATETOPICS, is_dry_run)?;
    // SAFETY: as in `describe_topics`.
    unsafe {
        let AdminRequest { client, options, queue } = &request;
        sys::rd_kafka_CreateTopics(
            client.ptr(),
            pointers.as_mut_ptr(),
            pointers.len(),
            options.as_ptr(),
            queue.as_ptr(),
        );
        let event = request.wait_for_result()?;
        let mut result_count = 0;
        let result = sys::rd_kafka_event_CreateTopics_result(event.as_ptr());
        let topic_results = sys::rd_kafka_CreateTopics_result_topics(result, &raw mut result_count);
        let mut results = HashMap::new();
        for &topic in borrow_slice(topic_results, result_count) {
            let result =
                convert_result(sys::rd_kafka_topic_result_error(topic), sys::rd_kafka_topic_result_error_string(topic));
            results.insert(copy_string(sys::rd_kafka_topic_result_name(topic)), result);
        }
        Ok(results)
    }
}

/// Changes some settings of a topic, and leaves the others. A value of `None` restores the broker's default.
pub fn alter_topic_config(
    client: &NativeClient,
    topic: &str,
    changes: &[(&str, Option<&str>)],
    is_dry_run: bool,
) -> Result<(), AdminError> {
    let topic = convert_topic_name(topic)?;
    let request = AdminRequest::new(client, Operation::RD_KAFKA_ADMIN_OP_INCREMENTALALTERCONFIGS, is_dry_run)?;
    // SAFETY: as in `describe_topics`. The resource copies each name and value, and a deletion takes a null value.
    unsafe {
        let resource_type = sys::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC;
        let resource = sys::rd_kafka_ConfigResource_new(resource_type, topic.as_ptr());
        let resource = OwnedPointer::new(resource, sys::rd_kafka_ConfigResource_destroy)?;
        for &(name, value) in changes {
            let (name, value) = (convert_config_text(name)?, value.map(convert_config_text).transpose()?);
            let (operation, value) = match &value {
                Some(value) => (sys::rd_kafka_AlterConfigOpType_t::RD_KAFKA_ALTER_CONFIG_OP_TYPE_SET, value.as_ptr()),
                None => (sys::rd_kafka_AlterConfigOpType_t::RD_KAFKA_ALTER_CONFIG_OP_TYPE_DELETE, null()),
            };
            let resource = resource.as_ptr();
            destroy_error(sys::rd_kafka_ConfigResource_add_incremental_config(
                resource,
                name.as_ptr(),
                operation,
                value,
            ));
        }
        let AdminRequest { client, options, queue } = &request;
        sys::rd_kafka_IncrementalAlterConfigs(
            client.ptr(),
            &mut resource.as_ptr(),
            1,
            options.as_ptr(),
            queue.as_ptr(),
        );
        let event = request.wait_for_result()?;
        let mut result_count = 0;
        let result = sys::rd_kafka_event_IncrementalAlterConfigs_result(event.as_ptr());
        let resources = sys::rd_kafka_IncrementalAlterConfigs_result_resources(result, &raw mut result_count);
        borrow_slice(resources, result_count).iter().try_for_each(|&resource| {
            let code = sys::rd_kafka_ConfigResource_error(resource);
            convert_result(code, sys::rd_kafka_ConfigResource_error_string(resource))
        })
    }
}

fn convert_topic_name(name: &str) -> Result<CString, RDKafkaErrorCode> {
    CString::new(name).map_err(|_| RDKafkaErrorCode::InvalidTopic)
}

fn convert_config_text(text: &str) -> Result<CString, RDKafkaErrorCode> {
    CString::new(text).map_err(|_| RDKafkaErrorCode::InvalidConfig)
}

fn convert_new_topic(topic: &NewTopic<'_>) -> Result<OwnedPointer<sys::rd_kafka_NewTopic_t>, RDKafkaErrorCode> {
    let &NewTopic { name, partition_count, replication_factor, .. } = topic;
    let name = convert_topic_name(name)?;
    // SAFETY: both functions copy their strings. The buffer for an error text has the length 0, so it is not written.
    unsafe {
        let native_topic =
            sys::rd_kafka_NewTopic_new(name.as_ptr(), partition_count, replication_factor, null_mut(), 0);
        // librdkafka rejects only a count that exceeds its own limits.
        let native_topic = OwnedPointer::new(native_topic, sys::rd_kafka_NewTopic_destroy)
            .map_err(|_| RDKafkaErrorCode::InvalidRequest)?;
        for (name, value) in &topic.config {
            let (name, value) = (convert_config_text(name)?, convert_config_text(value)?);
            sys::rd_kafka_NewTopic_set_config(native_topic.as_ptr(), name.as_ptr(), value.as_ptr());
        }
        Ok(native_topic)
    }
}

/// # Safety
/// `reason` is null, or points at a NUL-terminated string.
unsafe fn convert_result(code: sys::rd_kafka_resp_err_t, reason: *const c_char) -> Result<(), AdminError> {
    match code.into() {
        RDKafkaErrorCode::NoError => Ok(()),
        // SAFETY: the caller guarantees it.
        code => Err(AdminError { code, reason: unsafe { copy_string(reason) } }),
    }
}

/// # Safety
/// `error` is null, or belongs to the caller, who does not use it again.
unsafe fn destroy_error(error: *mut sys::rd_kafka_error_t) {
    if !error.is_null() {
        // SAFETY: the caller guarantees it.
        unsafe { sys::rd_kafka_error_destroy(error) }
    }
}

/// # Safety
/// `description` belongs to an event that is alive during the call.
unsafe fn convert_description(
    name: String,
    description: *const sys::rd_kafka_TopicDescription_t,
) -> Result<Topic, RDKafkaErrorCode> {
    // SAFETY: the caller guarantees that `description` is valid, and it owns all that is read here.
    // `rd_kafka_error_code` accepts a null pointer, and the other pointers that may be null are checked.
    unsafe {
        let code = RDKafkaErrorCode::from(sys::rd_kafka_error_code(sys::rd_kafka_TopicDescription_error(description)));
        if code != RDKafkaErrorCode::NoError {
            return Err(code);
        }
        let mut partition_count = 0;
        sys::rd_kafka_TopicDescription_partitions(description, &raw mut partition_count);
        let mut operation_count = 0;
        let operations = sys::rd_kafka_TopicDescription_authorized_operations(description, &raw mut operation_count);
        // If the broker does not report the authorized operations, all are assumed to be authorized.
        let is_authorized =
            |operation| operations.is_null() || borrow_slice(operations, operation_count).contains(&operation);
        Ok(Topic {
            name,
            id: copy_string(sys::rd_kafka_Uuid_base64str(sys::rd_kafka_TopicDescription_topic_id(description))),
            partition_count: partition_count as i32,
            is_readable: is_authorized(sys::rd_kafka_AclOperation_t::RD_KAFKA_ACL_OPERATION_READ),
            is_writable: is_authorized(sys::rd_kafka_AclOperation_t::RD_KAFKA_ACL_OPERATION_WRITE),
            config: HashMap::new(),
        })
    }
}

/// # Safety
/// `length` is 0, or `start` points at `length` values that live for `'a`.
unsafe fn borrow_slice<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller guarantees it.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
}

/// # Safety
/// `text` is null, or points at a NUL-terminated string.
unsafe fn copy_string(text: *const c_char) -> String {
    // SAFETY: the caller guarantees it.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned() }
}
