//! Converts an object to a value, following the serialized forms that the JDK documents for its classes.

use jiff::SignedDuration;
use num_bigint::{BigInt, Sign};

use super::instance::ClassData;
use super::time::convert_time;
use crate::format::decode::graph::{Graph, Node, NodeId, format_instant};
use crate::format::decode::input::{DecodeError, DecodeResult, Input};

const UNEXPECTED_FORM: DecodeError = DecodeError::Invalid("a JDK class has an unexpected serialized form");
/// The `tag` of the proxy of `Map.of`. The other tags are those of lists and sets.
const IMMUTABLE_MAP_TAG: i64 = 3;
/// A `BigDecimal` with a larger scale is written with an exponent.
const MAX_PLAIN_SCALE: i64 = 100;
/// Many decimals can share one `BigInteger`, whose digits each of them copies.
const MAX_DECIMAL_DIGITS: usize = 400;

/// `hierarchy` starts with the highest superclass. A subclass of a JDK class is converted like that class, and any
/// other object to its fields.
pub fn convert_instance<'a>(graph: &mut Graph<'a>, hierarchy: &[ClassData<'a>]) -> DecodeResult<Node<'a>> {
    for (index, data) in hierarchy.iter().enumerate() {
        if data.class_name == b"org.springframework.cache.support.NullValue" {
            return Ok(Node::Null);
        }
        let Some(Ok(name)) = data.class_name.strip_prefix(b"java.").map(str::from_utf8) else { continue };
        let instance = Instance { graph, data, subclass: hierarchy.get(index + 1) };
        let node = match instance.convert_scalar(name)? {
            Some(node) => Some(node),
            None => instance.convert_collection(name)?,
        };
        if let Some(node) = node {
            return Ok(node);
        }
    }
    let mut members = graph.collect_items(hierarchy.iter().flat_map(|data| data.fields.iter().copied()));
    // Only the class itself can interpret what it writes instead of fields.
    if let Some(data) = hierarchy.iter().rfind(|data| !data.block.is_empty() || !data.objects.is_empty())
        && members.is_empty()
    {
        let objects = Node::Array(graph.collect_items(data.objects.iter().copied()));
        for node in [Node::String(b"@class"), Node::String(data.class_name), Node::String(b"@objects"), objects] {
            members.push(graph.add_node(node)?);
        }
    }
    Ok(Node::Object(members))
}

struct Instance<'b, 'a> {
    graph: &'b Graph<'a>,
    data: &'b ClassData<'a>,
    subclass: Option<&'b ClassData<'a>>,
}

impl<'a> Instance<'_, 'a> {
    fn get_field(&self, name: &str) -> DecodeResult<NodeId> {
        self.graph.find_member(&self.data.fields, name).ok_or(UNEXPECTED_FORM)
    }

    fn get_integer_field(&self, name: &str) -> DecodeResult<i64> {
        self.graph.get_integer(self.get_field(name)?).ok_or(UNEXPECTED_FORM)
    }

    /// `name` is the name of the class without `java.`.
    fn convert_scalar(&self, name: &str) -> DecodeResult<Option<Node<'a>>> {
        let graph = self.graph;
        Ok(Some(match name {
            "lang.Boolean"
            | "lang.Byte"
            | "lang.Character"
            | "lang.Double"
            | "lang.Float"
            | "lang.Integer"
            | "lang.Long"
            | "lang.Short"
            | "util.concurrent.atomic.AtomicInteger"
            | "util.concurrent.atomic.AtomicLong"
            | "util.concurrent.atomic.AtomicReference" => Node::Alias(self.get_field("value")?),
            "util.concurrent.atomic.AtomicBoolean" => Node::Boolean(self.get_integer_field("value")? != 0),
            "net.URI" => Node::Alias(self.get_field("string")?),
            "util.UUID" => {
                let [high, low] = [self.get_integer_field("mostSigBits")?, self.get_integer_field("leastSigBits")?];
                graph.build_uuid(u128::from(high as u64) << 64 | u128::from(low as u64))
            }
            "math.BigInteger" => {
                let magnitude = graph.get_string(self.get_field("magnitude")?).ok_or(UNEXPECTED_FORM)?;
                let sign = if self.get_integer_field("signum")? < 0 { Sign::Minus } else { Sign::Plus };
                graph.build_big_integer(magnitude, |bytes| BigInt::from_bytes_be(sign, bytes))?
            }
            "math.BigDecimal" => self.convert_decimal()?,
            "util.Date" => {
                let millis = Input { rest: &self.data.block }.read_i64()?;
                let timestamp = self.subclass.filter(|subclass| subclass.class_name == b"java.sql.Timestamp");
                let nanos = timestamp.and_then(|data| graph.get_integer(graph.find_member(&data.fields, "nanos")?));
                let since_epoch = match nanos {
                    Some(nanos) => {
                        SignedDuration::from_secs(millis.div_euclid(1000)) + SignedDuration::from_nanos(nanos)
                    }
                    None => SignedDuration::from_millis(millis),
                };
                Node::String(format_instant(since_epoch, graph.bump))
            }
            "util.Calendar" => {
                Node::String(format_instant(SignedDuration::from_millis(self.get_integer_field("time")?), graph.bump))
            }
            "time.Ser" => convert_time(graph, Input { rest: &self.data.block })?,
            _ => return Ok(None),
        }))
    }

    fn convert_decimal(&self) -> DecodeResult<Node<'a>> {
        let mut buffer = itoa::Buffer::new();
        let unscaled = match self.graph[self.get_field("intVal")?] {
            Node::Integer(number) => buffer.format(number),
            Node::Number(text) if text.len() <= MAX_DECIMAL_DIGITS && is_integer_text(text) => {
                str::from_utf8(text).map_err(|_| UNEXPECTED_FORM)?
            }
            _ => return Err(UNEXPECTED_FORM),
        };
        let (sign, digits) = unscaled.split_at(unscaled.starts_with('-').into());
        Ok(Node::Number(match self.get_integer_field("scale")? {
            0 => self.graph.format_text(format_args!("{unscaled}")),
            scale @ 1..=MAX_PLAIN_SCALE => {
                let width = scale as usize;
                let (integer, fraction) = digits.split_at(digits.len().saturating_sub(width));
                self.graph.format_text(format_args!("{sign}{integer:0>1}.{fraction:0>width$}"))
            }
            scale => self.graph.format_text(format_args!("{unscaled}E{}", scale.saturating_neg())),
        }))
    }

    fn convert_collection(&self, name: &str) -> DecodeResult<Option<Node<'a>>> {
        let graph = self.graph;
        let objects = &self.data.objects[..];
        let to_array = |items: &[NodeId]| Node::Array(graph.collect_items(items.iter().copied()));
        let to_object = |members: &[NodeId]| Node::Object(graph.collect_items(members.iter().copied()));
        let without_terminator = |length| &objects[..objects.len().saturating_sub(length)];
        let Some(name) = name.strip_prefix("util.") else { return Ok(None) };
        Ok(Some(match name.strip_prefix("concurrent.").or(name.strip_prefix("Collections$")).unwrap_or(name) {
            "CollSer" if self.get_integer_field("tag")? & 0xff == IMMUTABLE_MAP_TAG => to_object(objects),
            "ArrayList"
            | "LinkedList"
            | "ArrayDeque"
            | "PriorityQueue"
            | "HashSet"
            | "CopyOnWriteArrayList"
            | "CollSer"
            | "EmptyList"
            | "EmptySet" => to_array(objects),
            // The first object is the comparator.
            "TreeSet" => to_array(objects.get(1..).ok_or(UNEXPECTED_FORM)?),
            "ConcurrentLinkedQueue" | "ConcurrentLinkedDeque" | "LinkedBlockingQueue" | "LinkedBlockingDeque" => {
                to_array(without_terminator(1))
            }
            "HashMap" | "TreeMap" | "Hashtable" | "IdentityHashMap" | "EnumMap" | "EmptyMap" => to_object(objects),
            "ConcurrentHashMap" => to_object(without_terminator(2)),
            "ConcurrentSkipListMap" => to_object(without_terminator(1)),
            "SingletonList" | "SingletonSet" => to_array(&[self.get_field("element")?]),
            "SingletonMap" => to_object(&[self.get_field("k")?, self.get_field("v")?]),
            "UnmodifiableCollection" | "SynchronizedCollection" | "CheckedCollection" => {
                Node::Alias(self.get_field("c")?)
            }
            "UnmodifiableMap" | "SynchronizedMap" | "CheckedMap" => Node::Alias(self.get_field("m")?),
            "Arrays$ArrayList" => Node::Alias(self.get_field("a")?),
            "CopyOnWriteArraySet" => Node::Alias(self.get_field("al")?),
            "EnumSet$SerializationProxy" => Node::Alias(self.get_field("elements")?),
            "Vector" => Node::Prefix(self.get_field("elementData")?, self.get_integer_field("elementCount")? as usize),
            "SetFromMap" | "ConcurrentSkipListSet" => Node::Keys(self.get_field("m")?),
            "ConcurrentHashMap$CollectionView" => Node::Keys(self.get_field("map")?),
            _ => return Ok(None),
        }))
    }
}

fn is_integer_text(text: &[u8]) -> bool {
    text.iter().all(|&byte| byte == b'-' || byte.is_ascii_digit())
}
