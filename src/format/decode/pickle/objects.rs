//! Converts the calls in a pickle to values, by the names of their callees. Nothing is called.

use bumpalo::collections::Vec as BumpVec;
use jiff::SignedDuration;
use jiff::civil::{Date, DateTime, Time};

use crate::format::decode::graph::{Graph, Items, Node, NodeId};
use crate::format::decode::input::{DecodeError, DecodeResult};
use crate::format::parse::json_scanner::scan_document;
use crate::format::parse::raw_value::RawKind;

/// Limits the data that a conversion reads from a node, because a pickle can pass one node to many calls.
const MAX_NAME_BYTES: usize = 200;
const MAX_SEARCHED_MEMBERS: usize = 16;
/// The bit in the month of a `datetime`, or in the hour of a `time`, that selects the second of two equal local times.
const FOLD_BIT: u8 = 0x80;

#[derive(Clone, Copy)]
pub struct Call {
    pub callee: NodeId,
    /// A tuple.
    pub arguments: NodeId,
}

/// What a node stands for, in addition to its value.
#[derive(Clone, Copy, Default)]
enum Origin<'a> {
    #[default]
    Data,
    /// A class or a function.
    Global { module: &'a [u8], name: &'a [u8] },
    /// An object whose value is its arguments, until it gets items or a state.
    Placeholder,
    /// A `uuid.UUID` before it gets its state.
    Uuid,
    /// A `timedelta`, or a time zone with that offset.
    Offset(SignedDuration),
    /// A zone of the time zone database.
    Zone(&'a [u8]),
}

pub struct Objects<'a> {
    pub graph: Graph<'a>,
    /// By node index. Later nodes are data.
    origins: BumpVec<'a, Origin<'a>>,
    /// The number of bytes that calls have converted from Latin-1.
    converted_bytes: usize,
}

impl<'a> Objects<'a> {
    pub fn new(graph: Graph<'a>) -> Self {
        Self { origins: BumpVec::new_in(graph.bump), graph, converted_bytes: 0 }
    }

    fn get_origin(&self, id: NodeId) -> Origin<'a> {
        self.origins.get(id.index()).copied().unwrap_or_default()
    }

    fn add_object(&mut self, node: Node<'a>, origin: Origin<'a>) -> DecodeResult<NodeId> {
        let id = self.graph.add_node(node)?;
        self.origins.resize(id.index(), Origin::Data);
        self.origins.push(origin);
        Ok(id)
    }

    /// The value of a class or a function is its name.
    pub fn add_global(&mut self, module: &'a [u8], name: &'a [u8]) -> DecodeResult<NodeId> {
        self.add_object(Node::String(name), Origin::Global { module, name })
    }

    /// Returns whether `id` is a placeholder, which it then ceases to be.
    pub fn take_placeholder(&mut self, id: NodeId) -> bool {
        let is_placeholder = matches!(self.get_origin(id), Origin::Placeholder);
        if is_placeholder {
            self.origins[id.index()] = Origin::Data;
        }
        is_placeholder
    }

    pub fn add_call(&mut self, call: Call) -> DecodeResult<NodeId> {
        let Node::Array(tuple) = &self.graph[call.arguments] else {
            return Err(DecodeError::Invalid("the arguments of a call are not a tuple"));
        };
        let argument_count = tuple.len();
        let arguments = self.graph.collect_items(tuple.iter().copied().take(4));
        if let Origin::Global { module, name } = self.get_origin(call.callee)
            && let Some((node, origin)) = self.convert_known_call(module, name, &arguments)?
        {
            return self.add_object(node, origin);
        }
        // An enum member or a `Fraction` is its only argument, and a named tuple is its arguments.
        let node = match argument_count {
            0 => Node::Object(Items::new_in(self.graph.bump)),
            1 => Node::Alias(arguments[0]),
            _ => Node::Alias(call.arguments),
        };
        self.add_object(node, Origin::Placeholder)
    }

    fn convert_known_call(
        &mut self,
        module: &[u8],
        name: &[u8],
        arguments: &[NodeId],
    ) -> DecodeResult<Option<(Node<'a>, Origin<'a>)>> {
        let graph = &self.graph;
        let first_text = arguments.first().and_then(|&id| graph.get_string(id));
        let create_items = || Items::new_in(graph.bump);
        let module = match module {
            b"__builtin__" => b"builtins".as_slice(),
            b"copy_reg" => b"copyreg",
            b"_decimal" | b"_pydecimal" => b"decimal",
            other => other,
        };
        let node = match (module, name, arguments) {
            (b"builtins", b"bytes" | b"bytearray", []) => Node::String(b""),
            (b"builtins", b"set" | b"frozenset", []) | (b"collections", b"deque", []) => Node::Array(create_items()),
            // The second argument is the maximum length.
            (b"collections", b"deque", &[items, _]) => return Ok(Some((Node::Alias(items), Origin::Placeholder))),
            (b"collections", b"defaultdict", _) => Node::Object(create_items()),
            (b"_codecs", b"encode", [_, _]) | (b"builtins", b"bytearray", [_, _]) if let Some(text) = first_text => {
                self.convert_latin1(text)?
            }
            (b"decimal", b"Decimal", [_]) if let Some(text) = first_text => {
                let is_number =
                    text.len() <= MAX_NAME_BYTES && scan_document(text).is_ok_and(|raw| raw.kind == RawKind::Literal);
                if is_number { Node::Number(text.trim_ascii()) } else { Node::String(text) }
            }
            (b"uuid", b"UUID", []) => return Ok(Some((Node::Null, Origin::Uuid))),
            // Before protocol 2, this creates an object of the first argument's class, with the value of its base class.
            (b"copyreg", b"_reconstructor", &[class, _, value]) => {
                return Ok(Some(match (self.get_origin(class), &graph[value]) {
                    (Origin::Global { module: b"uuid", name: b"UUID" }, _) => (Node::Null, Origin::Uuid),
                    (_, Node::Null) => (Node::Object(create_items()), Origin::Placeholder),
                    _ => (Node::Alias(value), Origin::Data),
                }));
            }
            // A class method, such as `ZoneInfo._unpickle`, or an enum member by name.
            (b"builtins", b"getattr", &[owner, attribute]) if let Some(name) = graph.get_string(attribute) => {
                let module = if let Origin::Global { module, .. } = self.get_origin(owner) { module } else { b"" };
                return Ok(Some((Node::String(name), Origin::Global { module, name })));
            }
            _ => return Ok(self.convert_time_call(module, name, arguments)),
        };
        Ok(Some((node, Origin::Data)))
    }

    /// Before protocol 3, bytes are stored as text with one character per byte.
    fn convert_latin1(&mut self, text: &[u8]) -> DecodeResult<Node<'a>> {
        self.converted_bytes += text.len();
        if self.converted_bytes > crate::format::MAX_VALUE_BYTES {
            return Err(DecodeError::TooLarge);
        }
        let characters = str::from_utf8(text).map_err(|_| DecodeError::Invalid("a string is not UTF-8"))?.chars();
        Ok(Node::String(
            BumpVec::from_iter_in(characters.map(|character| character as u8), self.graph.bump).into_bump_slice(),
        ))
    }

    fn convert_time_call(&self, module: &[u8], name: &[u8], arguments: &[NodeId]) -> Option<(Node<'a>, Origin<'a>)> {
        let graph = &self.graph;
        let build_offset =
            |offset| Some((Node::String(graph.format_text(format_args!("{offset}"))), Origin::Offset(offset)));
        let get_duration =
            |id, unit_nanos: i128| SignedDuration::try_from_nanos_i128(i128::from(graph.get_integer(id)?) * unit_nanos);
        let node = match (module, name, arguments) {
            (b"datetime", b"timedelta", &[days, seconds, micros]) => {
                let whole_seconds =
                    get_duration(days, 86_400_000_000_000)?.checked_add(get_duration(seconds, 1_000_000_000)?)?;
                return build_offset(whole_seconds.checked_add(get_duration(micros, 1_000)?)?);
            }
            (b"datetime", b"timezone", &[offset, ..]) => return Some((Node::Alias(offset), self.get_origin(offset))),
            (b"pytz", b"_UTC", []) | (b"dateutil.tz.tz", b"tzutc", []) => return build_offset(SignedDuration::ZERO),
            (b"pytz", b"_p", &[_, seconds, ..]) => return build_offset(get_duration(seconds, 1_000_000_000)?),
            (b"pytz", b"FixedOffset", &[minutes]) => return build_offset(get_duration(minutes, 60_000_000_000)?),
            (b"pytz", b"_p", &[key]) | (b"zoneinfo", b"_unpickle", &[key, _]) => {
                return Some((Node::Alias(key), Origin::Zone(graph.get_string(key)?)));
            }
            (b"datetime", b"date", &[state]) => {
                Node::String(graph.format_text(format_args!("{}", parse_date(graph.get_string(state)?)?)))
            }
            (b"datetime", b"time", &[state]) => {
                Node::String(graph.format_text(format_args!("{}", parse_time(graph.get_string(state)?)?)))
            }
            (b"datetime", b"datetime", &[state, ref zone @ ..]) => {
                let (date, time) = graph.get_string(state)?.split_at_checked(4)?;
                self.build_datetime(
                    parse_date(date)?.to_datetime(parse_time(time)?),
                    date[2] & FOLD_BIT != 0,
                    zone.first(),
                )
            }
            _ => return None,
        };
        Some((node, Origin::Data))
    }

    /// With a time zone of an unknown class, the text is not a valid timestamp.
    fn build_datetime(&self, datetime: DateTime, is_later: bool, zone: Option<&NodeId>) -> Node<'a> {
        match zone.map(|&zone| self.get_origin(zone)) {
            None => Node::String(self.graph.format_text(format_args!("{datetime}"))),
            Some(Origin::Offset(offset)) => self.graph.build_instant(datetime, offset),
            Some(Origin::Zone(name)) => self.graph.build_zoned_instant(datetime, name, is_later),
            Some(_) => Node::String(self.graph.format_text(format_args!("{datetime} in an unknown time zone"))),
        }
    }

    /// Makes the attributes in `state` the value of the object `id`. A container or a converted value keeps its own.
    pub fn set_state(&mut self, id: NodeId, state: NodeId) -> DecodeResult<()> {
        let graph = &self.graph;
        let find_attribute = |name| match &graph[state] {
            Node::Object(members) if members.len() <= MAX_SEARCHED_MEMBERS => graph.find_member(members, name),
            _ => None,
        };
        let is_object = |id: NodeId| matches!(graph[id], Node::Object(_));
        let node = match (self.get_origin(id), &graph[state]) {
            (Origin::Uuid, _) => {
                let bits = find_attribute("int").and_then(|number| match graph[number] {
                    Node::Integer(bits) => bits.try_into().ok(),
                    Node::Number(digits) => str::from_utf8(digits.get(..digits.len().min(40))?).ok()?.parse().ok(),
                    _ => None,
                });
                graph.build_uuid(bits.ok_or(DecodeError::Invalid("a UUID has no valid state"))?)
            }
            // A class with `__slots__` has two dictionaries, of which the first may be `None`.
            (Origin::Placeholder, Node::Array(parts))
                if let [attributes, slots] = parts[..]
                    && is_object(slots) =>
            {
                if is_object(attributes) {
                    Node::Merged(attributes, slots)
                } else if let Node::Null = graph[attributes] {
                    Node::Alias(slots)
                } else {
                    Node::Alias(state)
                }
            }
            // Pydantic nests the attributes.
            (Origin::Placeholder, _) => Node::Alias(find_attribute("__dict__").unwrap_or(state)),
            _ => return Ok(()),
        };
        self.graph[id] = node;
        Ok(())
    }
}

fn parse_date(state: &[u8]) -> Option<Date> {
    let &[year_high, year_low, month, day] = state else { return None };
    Date::new(i16::from_be_bytes([year_high, year_low]), (month & !FOLD_BIT) as i8, day as i8).ok()
}

fn parse_time(state: &[u8]) -> Option<Time> {
    let &[hour, minute, second, high, middle, low] = state else { return None };
    let nanos = i32::from_be_bytes([0, high, middle, low]).checked_mul(1_000)?;
    Time::new((hour & !FOLD_BIT) as i8, minute as i8, second as i8, nanos).ok()
}
