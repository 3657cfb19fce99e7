//! The stack machine of the pickle format, without the ability to import or call anything.

use bumpalo::Bump;
use bumpalo::collections::Vec as BumpVec;
use num_bigint::BigInt;

use super::literals::{parse_integer, parse_number, parse_string, parse_unicode};
use super::objects::{Call, Objects};
use crate::format::decode::graph::{Graph, Items, Node, NodeId};
use crate::format::decode::input::{DecodeError, DecodeResult, Input, MAX_NODE_COUNT};

const MAX_PROTOCOL: u8 = 5;
const STACK_UNDERFLOW: DecodeError = DecodeError::Invalid("an opcode lacks its operands");
const INVALID_OPERAND: DecodeError = DecodeError::Invalid("an opcode has an operand of the wrong type");
const INVALID_MEMO_INDEX: DecodeError = DecodeError::Invalid("it has an invalid memo index");

pub fn write_json(bytes: &[u8], bump: &Bump, out: &mut Vec<u8>) -> DecodeResult<()> {
    let mut machine = Machine {
        input: Input { rest: bytes },
        objects: Objects::new(Graph::new(bump)),
        stack: Items::new_in(bump),
        marks: BumpVec::new_in(bump),
        memo: BumpVec::new_in(bump),
        max_memo_index: bytes.len().min(MAX_NODE_COUNT),
        push_count: 0,
    };
    let root = machine.run_opcodes()?;
    machine.input.expect_end()?;
    machine.objects.graph.write_json(root, out)
}

struct Machine<'a> {
    input: Input<'a>,
    objects: Objects<'a>,
    stack: Items<'a>,
    /// The length of the stack at each open `MARK`.
    marks: BumpVec<'a, usize>,
    memo: BumpVec<'a, Option<NodeId>>,
    /// A pickler numbers the memo consecutively, so an index cannot exceed the number of opcodes.
    max_memo_index: usize,
    push_count: usize,
}

impl<'a> Machine<'a> {
    /// Returns the value at `STOP`. The comments name the opcodes as Python's `pickletools` does.
    fn run_opcodes(&mut self) -> DecodeResult<NodeId> {
        loop {
            match self.input.read_byte()? {
                b'.' => return self.pop_value(),                      // STOP
                0x80 if self.input.read_byte()? <= MAX_PROTOCOL => {} // PROTO
                0x95 => _ = self.input.read_bytes(8)?,                // FRAME
                b'(' => self.push_mark()?,
                b'0' if self.marks.last() == Some(&self.stack.len()) => _ = self.marks.pop(), // POP
                b'0' => _ = self.pop_value()?,
                b'1' => _ = self.pop_to_mark()?,              // POP_MARK
                b'2' => self.push_value(self.peek_value()?)?, // DUP
                0x94 => self.store_in_memo(self.memo.len())?, // MEMOIZE
                opcode @ (b'p' | b'q' | b'r') => {
                    self.read_memo_index(opcode).and_then(|index| self.store_in_memo(index))?
                } // PUT
                opcode @ (b'g' | b'h' | b'j') => {
                    self.read_memo_index(opcode).and_then(|index| self.load_from_memo(index))?
                } // GET
                opcode @ (b'a' | b's' | b'e' | b'u' | 0x90) => self.add_children(opcode)?,
                opcode @ (b'c' | 0x93 | b'R' | 0x81 | 0x92 | b'i' | b'o' | b'b') => self.run_object_opcode(opcode)?,
                opcode => {
                    let node = self.read_node(opcode)?;
                    let id = self.objects.graph.add_node(node)?;
                    self.push_value(id)?;
                }
            }
        }
    }

    /// Runs an opcode that creates a scalar or a container.
    fn read_node(&mut self, opcode: u8) -> DecodeResult<Node<'a>> {
        let bump = self.objects.graph.bump;
        let input = &mut self.input;
        Ok(match opcode {
            b'N' => Node::Null,
            0x88 | 0x89 => Node::Boolean(opcode == 0x88), // NEWTRUE, NEWFALSE
            b'I' | b'L' => parse_integer(input.read_until(b'\n')?)?,
            b'J' => Node::Integer(i32::from_le_bytes(input.read_array()?).into()), // BININT
            b'K' => Node::Integer(input.read_le_length::<1>()? as i64),            // BININT1
            b'M' => Node::Integer(input.read_le_length::<2>()? as i64),            // BININT2
            0x8a => self.read_long::<1>()?,
            0x8b => self.read_long::<4>()?,
            b'F' => Node::Double(parse_number(input.read_until(b'\n')?)?),
            b'G' => Node::Double(f64::from_be_bytes(input.read_array()?)), // BINFLOAT
            b'S' => Node::String(parse_string(input.read_until(b'\n')?, bump)?),
            b'V' => Node::String(parse_unicode(input.read_until(b'\n')?, bump)?),
            b'U' | b'C' | 0x8c => Node::String(self.read_sized::<1>()?), // SHORT_BINSTRING, -BYTES, -UNICODE
            b'T' | b'B' | b'X' => Node::String(self.read_sized::<4>()?), // BINSTRING, -BYTES, -UNICODE
            0x8d | 0x8e | 0x96 => Node::String(self.read_sized::<8>()?), // BINUNICODE8, BINBYTES8, BYTEARRAY8
            b']' | b')' | 0x8f => Node::Array(Items::new_in(bump)),      // EMPTY_LIST, -TUPLE, -SET
            b'}' => Node::Object(Items::new_in(bump)),
            b'l' | b't' | 0x91 => Node::Array(self.pop_to_mark()?), // LIST, TUPLE, FROZENSET
            0x85..=0x87 => Node::Array(self.pop_values(usize::from(opcode - 0x84))?), // TUPLE1 to TUPLE3
            b'd' => Node::Object(check_pairs(self.pop_to_mark()?)?),
            _ => return Err(DecodeError::Invalid("it has an unknown or unsupported opcode")),
        })
    }

    /// Runs `APPEND`, `SETITEM`, `APPENDS`, `SETITEMS` or `ADDITEMS`.
    fn add_children(&mut self, opcode: u8) -> DecodeResult<()> {
        let children = match opcode {
            b'a' => self.pop_values(1)?,
            b's' => self.pop_values(2)?,
            b'u' => check_pairs(self.pop_to_mark()?)?,
            _ => self.pop_to_mark()?,
        };
        let id = self.peek_value()?;
        let is_dictionary = matches!(opcode, b's' | b'u');
        let is_placeholder = self.objects.take_placeholder(id);
        match &mut self.objects.graph[id] {
            node if is_placeholder => {
                *node = if is_dictionary { Node::Object(children) } else { Node::Array(children) }
            }
            Node::Object(members) if is_dictionary => members.extend_from_slice_copy(&children),
            Node::Array(items) if !is_dictionary => items.extend_from_slice_copy(&children),
            _ => return Err(INVALID_OPERAND),
        }
        Ok(())
    }

    /// Runs an opcode that names a class or a function, calls one, or sets the state of an object.
    fn run_object_opcode(&mut self, opcode: u8) -> DecodeResult<()> {
        let id = match opcode {
            b'c' => self.read_global()?,
            0x93 => {
                // STACK_GLOBAL
                let names = self.pop_values(2)?;
                let [module, name] =
                    [0, 1].map(|index| self.objects.graph.get_string(names[index]).ok_or(INVALID_OPERAND));
                self.objects.add_global(module?, name?)?
            }
            b'b' => {
                // BUILD
                let state = self.pop_value()?;
                return self.objects.set_state(self.peek_value()?, state);
            }
            b'i' => {
                // INST
                let callee = self.read_global()?;
                let arguments = Node::Array(self.pop_to_mark()?);
                let arguments = self.objects.graph.add_node(arguments)?;
                self.objects.add_call(Call { callee, arguments })?
            }
            b'o' => {
                // OBJ
                let mut operands = self.pop_to_mark()?;
                let callee = if operands.is_empty() { return Err(STACK_UNDERFLOW) } else { operands.remove(0) };
                let arguments = self.objects.graph.add_node(Node::Array(operands))?;
                self.objects.add_call(Call { callee, arguments })?
            }
            _ => {
                // REDUCE, NEWOBJ, and NEWOBJ_EX, which also has keyword arguments
                let operands = self.pop_values(if opcode == 0x92 { 3 } else { 2 })?;
                self.objects.add_call(Call { callee: operands[0], arguments: operands[1] })?
            }
        };
        self.push_value(id)
    }

    fn read_global(&mut self) -> DecodeResult<NodeId> {
        let (module, name) = (self.input.read_until(b'\n')?, self.input.read_until(b'\n')?);
        self.objects.add_global(module, name)
    }

    /// Reads bytes after their length in `N` bytes.
    fn read_sized<const N: usize>(&mut self) -> DecodeResult<&'a [u8]> {
        let length = self.input.read_le_length::<N>()?;
        self.input.read_bytes(length)
    }

    fn read_long<const N: usize>(&mut self) -> DecodeResult<Node<'a>> {
        let bytes = self.read_sized::<N>()?;
        self.objects.graph.build_big_integer(bytes, BigInt::from_signed_bytes_le)
    }

    fn read_memo_index(&mut self, opcode: u8) -> DecodeResult<usize> {
        match opcode {
            b'p' | b'g' => parse_number(self.input.read_until(b'\n')?),
            b'q' | b'h' => self.input.read_le_length::<1>(),
            _ => self.input.read_le_length::<4>(),
        }
    }

    fn store_in_memo(&mut self, index: usize) -> DecodeResult<()> {
        if index > self.max_memo_index {
            return Err(INVALID_MEMO_INDEX);
        }
        self.memo.resize(self.memo.len().max(index + 1), None);
        self.memo[index] = Some(self.peek_value()?);
        Ok(())
    }

    fn load_from_memo(&mut self, index: usize) -> DecodeResult<()> {
        self.push_value(self.memo.get(index).copied().flatten().ok_or(INVALID_MEMO_INDEX)?)
    }

    fn count_push(&mut self) -> DecodeResult<()> {
        self.push_count += 1;
        if self.push_count > MAX_NODE_COUNT { Err(DecodeError::TooManyNodes) } else { Ok(()) }
    }

    fn push_value(&mut self, id: NodeId) -> DecodeResult<()> {
        self.stack.push(id);
        self.count_push()
    }

    fn push_mark(&mut self) -> DecodeResult<()> {
        self.marks.push(self.stack.len());
        self.count_push()
    }

    fn peek_value(&self) -> DecodeResult<NodeId> {
        self.stack.last().copied().ok_or(STACK_UNDERFLOW)
    }

    fn pop_value(&mut self) -> DecodeResult<NodeId> {
        self.stack.pop().ok_or(STACK_UNDERFLOW)
    }

    fn pop_values(&mut self, value_count: usize) -> DecodeResult<Items<'a>> {
        let start = self.stack.len().checked_sub(value_count).ok_or(STACK_UNDERFLOW)?;
        Ok(self.objects.graph.collect_items(self.stack.drain(start..)))
    }

    fn pop_to_mark(&mut self) -> DecodeResult<Items<'a>> {
        let value_count = self.marks.pop().and_then(|start| self.stack.len().checked_sub(start));
        self.pop_values(value_count.ok_or(STACK_UNDERFLOW)?)
    }
}

fn check_pairs(members: Items<'_>) -> DecodeResult<Items<'_>> {
    if members.len().is_multiple_of(2) { Ok(members) } else { Err(STACK_UNDERFLOW) }
}
