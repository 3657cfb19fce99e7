//! Converts the output of PHP's `serialize` to JSON.

use bumpalo::Bump;
use jiff::civil::DateTime;
use phpserz::{PhpParser, PhpToken};

use super::graph::{Graph, Items, Node, NodeId};
use super::input::{DecodeError, DecodeResult, Input};
use crate::format::parse::json_scanner::MAX_VALUE_DEPTH;

const INVALID_TOKEN: DecodeError = DecodeError::Invalid("it is not the output of serialize()");

/// The values of a `DateTime`'s `timezone_type`. The remaining one is an abbreviation, such as `CET`.
const OFFSET_ZONE_TYPE: i64 = 1;
const NAMED_ZONE_TYPE: i64 = 3;

pub fn write_json(bytes: &[u8], bump: &Bump, out: &mut Vec<u8>) -> DecodeResult<()> {
    let mut reader = Reader { input: Input { rest: bytes }, graph: Graph::new(bump), values: Items::new_in(bump) };
    let root = reader.read_value(0)?;
    reader.input.expect_end()?;
    reader.graph.write_json(root, out)
}

struct Reader<'a> {
    input: Input<'a>,
    graph: Graph<'a>,
    /// The targets of references, which number them from 1. Keys and `R:` references are not numbered.
    values: Items<'a>,
}

impl<'a> Reader<'a> {
    fn read_token(&mut self) -> DecodeResult<PhpToken<'a>> {
        let mut parser = PhpParser::new(self.input.rest);
        let token = parser.read_token().map_err(|_| INVALID_TOKEN)?;
        self.input.read_bytes(parser.position())?;
        Ok(token)
    }

    /// `depth` is the number of containers that enclose the value.
    fn read_value(&mut self, depth: usize) -> DecodeResult<NodeId> {
        let id = self.graph.add_node(Node::Null)?;
        if !self.input.rest.starts_with(b"R") {
            self.values.push(id);
        }
        self.graph[id] =
            if self.input.rest.starts_with(b"E:") { self.read_enum_case()? } else { self.read_node(depth)? };
        Ok(id)
    }

    fn read_node(&mut self, depth: usize) -> DecodeResult<Node<'a>> {
        Ok(match self.read_token()? {
            PhpToken::Null => Node::Null,
            PhpToken::Boolean(boolean) => Node::Boolean(boolean),
            PhpToken::Integer(number) => Node::Integer(number),
            PhpToken::Float(number) => Node::Double(number),
            // The payload of a `Serializable` class has a format that only the class knows.
            PhpToken::String(text) | PhpToken::CustomObject { payload: text, .. } => Node::String(text.as_bytes()),
            PhpToken::Array { elements } => {
                let members = self.read_members(elements, false, depth)?;
                let pairs = members.as_chunks().0;
                let is_list =
                    pairs.iter().zip(0..).all(|(&[key, _], index)| self.graph.get_integer(key) == Some(index));
                if is_list {
                    Node::Array(self.graph.collect_items(pairs.iter().map(|&[_, value]| value)))
                } else {
                    Node::Object(members)
                }
            }
            PhpToken::Object { properties, .. } => {
                let members = self.read_members(properties, true, depth)?;
                self.convert_datetime(&members).unwrap_or(Node::Object(members))
            }
            PhpToken::Reference { id, .. } => {
                let target = usize::try_from(id).ok().and_then(|number| self.values.get(number.checked_sub(1)?));
                Node::Alias(*target.ok_or(DecodeError::Invalid("a reference has no target"))?)
            }
            PhpToken::End => return Err(INVALID_TOKEN),
        })
    }

    /// Reads `E:9:"Tier:Gold";`, which phpserz does not support, as the name of the case.
    fn read_enum_case(&mut self) -> DecodeResult<Node<'a>> {
        self.input.read_until(b':')?;
        let length = str::from_utf8(self.input.read_until(b':')?).ok().and_then(|digits| digits.parse::<u32>().ok());
        let [b'"', name @ .., b'"', b';'] = self.input.read_bytes(length.ok_or(INVALID_TOKEN)? as usize + 3)? else {
            return Err(INVALID_TOKEN);
        };
        Ok(Node::String(&name[memchr::memrchr(b':', name).ok_or(INVALID_TOKEN)? + 1..]))
    }

    /// The names of an object's properties lose the prefix that marks them as protected or private.
    fn read_members(&mut self, member_count: u32, is_object: bool, depth: usize) -> DecodeResult<Items<'a>> {
        if depth >= MAX_VALUE_DEPTH {
            return Err(DecodeError::TooDeep);
        }
        let mut members = Items::new_in(self.graph.bump);
        for _ in 0..member_count {
            let key = match self.read_token()? {
                PhpToken::Integer(index) => Node::Integer(index),
                PhpToken::String(name) if is_object => Node::String(name.to_property().as_bytes()),
                PhpToken::String(name) => Node::String(name.as_bytes()),
                _ => return Err(INVALID_TOKEN),
            };
            members.extend([self.graph.add_node(key)?, self.read_value(depth + 1)?]);
        }
        if self.read_token()? == PhpToken::End { Ok(members) } else { Err(INVALID_TOKEN) }
    }

    /// Converts an object with the properties of `DateTime`, which Carbon's classes also have.
    fn convert_datetime(&self, members: &[NodeId]) -> Option<Node<'a>> {
        let graph = &self.graph;
        let zone_type = graph.get_integer(graph.find_member(members, "timezone_type")?)?;
        let get_text = |name| {
            str::from_utf8(graph.get_string(graph.find_member(members, name)?)?).ok().filter(|text| text.len() < 100)
        };
        let datetime: DateTime = get_text("date")?.parse().ok()?;
        let zone = get_text("timezone")?;
        Some(match zone_type {
            NAMED_ZONE_TYPE if zone != "UTC" => graph.build_zoned_instant(datetime, zone.as_bytes(), false),
            OFFSET_ZONE_TYPE => Node::String(graph.format_text(format_args!("{datetime}{zone}"))),
            _ if matches!(zone, "UTC" | "GMT" | "Z") => graph.build_instant(datetime, Default::default()),
            _ => Node::String(graph.format_text(format_args!("{datetime} {zone}"))),
        })
    }
}
