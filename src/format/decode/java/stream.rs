//! Parses the grammar of the Java Object Serialization Stream Protocol.

use bumpalo::Bump;
use bumpalo::collections::Vec as BumpVec;

use super::classes::convert_instance;
use super::instance::ClassData;
use crate::format::decode::graph::{Graph, Items, Node, NodeId};
use crate::format::decode::input::{DecodeError, DecodeResult, Input, MAX_NODE_COUNT};
use crate::format::parse::json_scanner::MAX_VALUE_DEPTH;

const STREAM_HEADER: &[u8] = b"\xac\xed\x00\x05";
const BASE_HANDLE: usize = 0x7e_0000;

const TC_NULL: u8 = 0x70;
const TC_REFERENCE: u8 = 0x71;
const TC_CLASSDESC: u8 = 0x72;
const TC_OBJECT: u8 = 0x73;
const TC_STRING: u8 = 0x74;
const TC_ARRAY: u8 = 0x75;
const TC_CLASS: u8 = 0x76;
const TC_BLOCKDATA: u8 = 0x77;
const TC_ENDBLOCKDATA: u8 = 0x78;
const TC_BLOCKDATALONG: u8 = 0x7a;
const TC_LONGSTRING: u8 = 0x7c;
const TC_PROXYCLASSDESC: u8 = 0x7d;
const TC_ENUM: u8 = 0x7e;

const SC_WRITE_METHOD: u8 = 0x01;
const SC_EXTERNALIZABLE: u8 = 0x04;
const SC_BLOCK_DATA: u8 = 0x08;

/// Leaves room for objects that are not levels in JSON, such as boxed values, wrappers and class descriptors.
const MAX_STREAM_DEPTH: usize = MAX_VALUE_DEPTH + 16;
const MAX_HIERARCHY_LENGTH: usize = 32;

const INVALID_TYPE_CODE: DecodeError = DecodeError::Invalid("it has an unexpected type code");
const INVALID_REFERENCE: DecodeError = DecodeError::Invalid("a reference has no target");

pub fn write_json(bytes: &[u8], bump: &Bump, out: &mut Vec<u8>) -> DecodeResult<()> {
    let rest = bytes.strip_prefix(STREAM_HEADER).ok_or(DecodeError::Invalid("it does not start with 0xaced0005"))?;
    let mut reader = Reader {
        input: Input { rest },
        graph: Graph::new(bump),
        handles: BumpVec::new_in(bump),
        depth: 0,
        item_count: 0,
    };
    let root = reader.read_object()?;
    reader.input.expect_end()?;
    reader.graph.write_json(root, out)
}

struct Class<'a> {
    name: &'a [u8],
    flags: u8,
    /// The type code and the name of each field.
    fields: &'a [(u8, NodeId)],
    superclass: Option<&'a Class<'a>>,
    hierarchy_length: usize,
}

#[derive(Clone, Copy)]
enum Handle<'a> {
    Object(NodeId),
    Class(&'a Class<'a>),
    /// A class descriptor that is still being read.
    Pending,
}

struct Reader<'a> {
    input: Input<'a>,
    graph: Graph<'a>,
    handles: BumpVec<'a, Handle<'a>>,
    depth: usize,
    /// The number of references, descriptors and classes of objects that were read. They take memory, but are not nodes.
    item_count: usize,
}

impl<'a> Reader<'a> {
    /// Runs `read` one level deeper.
    fn read_nested<T>(&mut self, read: impl FnOnce(&mut Self) -> DecodeResult<T>) -> DecodeResult<T> {
        self.depth += 1;
        self.item_count += 1;
        if self.depth > MAX_STREAM_DEPTH {
            return Err(DecodeError::TooDeep);
        }
        if self.item_count > MAX_NODE_COUNT {
            return Err(DecodeError::TooManyNodes);
        }
        let result = read(self);
        self.depth -= 1;
        result
    }

    fn read_object(&mut self) -> DecodeResult<NodeId> {
        self.read_nested(|reader| match reader.input.read_byte()? {
            TC_NULL => reader.graph.add_node(Node::Null),
            TC_REFERENCE => match reader.read_handle()? {
                Handle::Object(id) => Ok(id),
                Handle::Class(_) | Handle::Pending => Err(INVALID_REFERENCE),
            },
            TC_STRING => reader.read_referenceable(|reader| reader.read_text::<2>().map(Node::String)),
            TC_LONGSTRING => reader.read_referenceable(|reader| reader.read_text::<8>().map(Node::String)),
            type_code @ (TC_OBJECT | TC_ARRAY | TC_ENUM | TC_CLASS) => {
                let class = reader.read_class()?.ok_or(INVALID_TYPE_CODE)?;
                reader.read_referenceable(|reader| match type_code {
                    TC_OBJECT => reader.read_instance(class),
                    TC_ARRAY => reader.read_array(class),
                    TC_ENUM => reader.read_object().map(Node::Alias),
                    _ => Ok(Node::String(class.name)),
                })
            }
            _ => Err(INVALID_TYPE_CODE),
        })
    }

    /// Assigns the next handle before it runs `read`, because the object's content may refer to it.
    fn read_referenceable(&mut self, read: impl FnOnce(&mut Self) -> DecodeResult<Node<'a>>) -> DecodeResult<NodeId> {
        let id = self.graph.add_node(Node::Null)?;
        self.handles.push(Handle::Object(id));
        self.graph[id] = read(self)?;
        Ok(id)
    }

    fn read_handle(&mut self) -> DecodeResult<Handle<'a>> {
        let index = self.input.read_be_length::<4>()?.checked_sub(BASE_HANDLE);
        index.and_then(|index| self.handles.get(index)).copied().ok_or(INVALID_REFERENCE)
    }

    /// Reads modified UTF-8 after its length in `N` bytes.
    fn read_text<const N: usize>(&mut self) -> DecodeResult<&'a [u8]> {
        let length = self.input.read_be_length::<N>()?;
        Ok(convert_modified_utf8(self.input.read_bytes(length)?, self.graph.bump))
    }

    fn read_class(&mut self) -> DecodeResult<Option<&'a Class<'a>>> {
        match self.input.read_byte()? {
            TC_NULL => Ok(None),
            TC_REFERENCE => match self.read_handle()? {
                Handle::Class(class) => Ok(Some(class)),
                Handle::Object(_) | Handle::Pending => Err(INVALID_REFERENCE),
            },
            type_code @ (TC_CLASSDESC | TC_PROXYCLASSDESC) => {
                self.read_nested(|reader| reader.read_class_descriptor(type_code == TC_PROXYCLASSDESC)).map(Some)
            }
            _ => Err(INVALID_TYPE_CODE),
        }
    }

    fn read_class_descriptor(&mut self, is_proxy: bool) -> DecodeResult<&'a Class<'a>> {
        let handle_index = self.handles.len();
        self.handles.push(Handle::Pending);
        let mut class = Class { name: b"", flags: 0, fields: &[], superclass: None, hierarchy_length: 1 };
        if is_proxy {
            for _ in 0..self.input.read_be_length::<4>()? {
                self.read_text::<2>()?;
            }
        } else {
            class.name = self.read_text::<2>()?;
            let _serial_version_uid = self.input.read_i64()?;
            class.flags = self.input.read_byte()?;
            class.fields = self.read_field_descriptors()?;
        }
        self.read_annotations(&mut self.create_class_data(&class))?;
        class.superclass = self.read_class()?;
        class.hierarchy_length += class.superclass.map_or(0, |superclass| superclass.hierarchy_length);
        if class.hierarchy_length > MAX_HIERARCHY_LENGTH {
            return Err(DecodeError::Invalid("a class hierarchy has more than 32 levels"));
        }
        let class = self.graph.bump.alloc(class);
        self.handles[handle_index] = Handle::Class(class);
        Ok(class)
    }

    fn read_field_descriptors(&mut self) -> DecodeResult<&'a [(u8, NodeId)]> {
        let mut fields = BumpVec::new_in(self.graph.bump);
        for _ in 0..self.input.read_be_length::<2>()? {
            let type_code = self.input.read_byte()?;
            let name = self.read_text::<2>()?;
            if matches!(type_code, b'L' | b'[') {
                let _type_name = self.read_object()?;
            }
            fields.push((type_code, self.graph.add_node(Node::String(name))?));
        }
        Ok(fields.into_bump_slice())
    }

    fn create_class_data(&self, class: &Class<'a>) -> ClassData<'a> {
        let bump = self.graph.bump;
        ClassData {
            class_name: class.name,
            fields: Items::new_in(bump),
            block: BumpVec::new_in(bump),
            objects: Items::new_in(bump),
        }
    }

    fn read_instance(&mut self, class: &'a Class<'a>) -> DecodeResult<Node<'a>> {
        self.item_count += class.hierarchy_length;
        let mut hierarchy = BumpVec::with_capacity_in(class.hierarchy_length, self.graph.bump);
        if class.flags & SC_EXTERNALIZABLE == 0 {
            self.read_hierarchy(class, &mut hierarchy)?;
        } else if class.flags & SC_BLOCK_DATA != 0 {
            let mut data = self.create_class_data(class);
            self.read_annotations(&mut data)?;
            hierarchy.push(data);
        } else {
            return Err(DecodeError::Invalid("an Externalizable object uses the protocol of JDK 1.1"));
        }
        convert_instance(&mut self.graph, &hierarchy)
    }

    /// Appends the data of each class of an object, starting with the highest superclass.
    fn read_hierarchy(&mut self, class: &'a Class<'a>, hierarchy: &mut BumpVec<'a, ClassData<'a>>) -> DecodeResult<()> {
        for distance in (0..class.hierarchy_length).rev() {
            let class =
                std::iter::successors(Some(class), |class| class.superclass).nth(distance).ok_or(INVALID_REFERENCE)?;
            let mut data = self.create_class_data(class);
            for &(type_code, name) in class.fields {
                data.fields.extend([name, self.read_value(type_code)?]);
            }
            if class.flags & SC_WRITE_METHOD != 0 {
                self.read_annotations(&mut data)?;
            }
            hierarchy.push(data);
        }
        Ok(())
    }

    fn read_annotations(&mut self, data: &mut ClassData<'a>) -> DecodeResult<()> {
        loop {
            if !matches!(self.input.rest.first(), Some(&(TC_BLOCKDATA | TC_BLOCKDATALONG | TC_ENDBLOCKDATA))) {
                data.objects.push(self.read_object()?);
                continue;
            }
            let length = match self.input.read_byte()? {
                TC_BLOCKDATA => self.input.read_be_length::<1>()?,
                TC_BLOCKDATALONG => self.input.read_be_length::<4>()?,
                _ => return Ok(()),
            };
            data.block.extend_from_slice_copy(self.input.read_bytes(length)?);
        }
    }

    fn read_array(&mut self, class: &Class<'a>) -> DecodeResult<Node<'a>> {
        let [b'[', item_type_code, ..] = *class.name else { return Err(INVALID_TYPE_CODE) };
        let item_count = self.input.read_be_length::<4>()?;
        if item_type_code == b'B' {
            return self.input.read_bytes(item_count).map(Node::String);
        }
        let mut items = Items::new_in(self.graph.bump);
        for _ in 0..item_count {
            items.push(self.read_value(item_type_code)?);
        }
        Ok(Node::Array(items))
    }

    /// Reads a field or an array item.
    fn read_value(&mut self, type_code: u8) -> DecodeResult<NodeId> {
        let input = &mut self.input;
        let node = match type_code {
            b'L' | b'[' => return self.read_object(),
            b'Z' => Node::Boolean(input.read_byte()? != 0),
            b'B' => Node::Integer((input.read_byte()? as i8).into()),
            b'S' => Node::Integer(i16::from_be_bytes(input.read_array()?).into()),
            b'I' => Node::Integer(input.read_i32()?.into()),
            b'J' => Node::Integer(input.read_i64()?),
            b'F' => Node::Float(f32::from_be_bytes(input.read_array()?)),
            b'D' => Node::Double(f64::from_be_bytes(input.read_array()?)),
            b'C' => Node::String(match char::from_u32(input.read_be_length::<2>()? as u32) {
                Some(character) => self.graph.format_text(format_args!("{character}")),
                // Like an unpaired surrogate in a string, this is not UTF-8.
                None => b"\xed",
            }),
            _ => return Err(INVALID_TYPE_CODE),
        };
        self.graph.add_node(node)
    }
}

/// Converts the two sequences in which modified UTF-8 differs from UTF-8: NUL, and surrogate pairs. An unpaired
/// surrogate remains, so that a string column rejects it.
fn convert_modified_utf8<'a>(mut text: &'a [u8], bump: &'a Bump) -> &'a [u8] {
    if memchr::memchr2(0xc0, 0xed, text).is_none() {
        return text;
    }
    let mut utf8 = BumpVec::with_capacity_in(text.len(), bump);
    loop {
        text = match text {
            [] => return utf8.into_bump_slice(),
            [0xc0, 0x80, rest @ ..] => {
                utf8.push(0);
                rest
            }
            [0xed, a @ 0xa0..=0xaf, b @ 0x80..=0xbf, 0xed, c @ 0xb0..=0xbf, d @ 0x80..=0xbf, rest @ ..] => {
                let get_ten_bits = |high: &u8, low: &u8| u32::from(high & 0x0f) << 6 | u32::from(low & 0x3f);
                let character = char::from_u32(0x1_0000 + (get_ten_bits(a, b) << 10 | get_ten_bits(c, d)));
                utf8.extend_from_slice(character.unwrap_or_default().encode_utf8(&mut [0; 4]).as_bytes());
                rest
            }
            [byte, rest @ ..] => {
                utf8.push(*byte);
                rest
            }
        };
    }
}
