//! `json`, which is only checked, and `jsonb`.
//!
//! A `jsonb` container is a count, then an entry for each child with its kind and length, then the children.
//! An object has all its keys first, the shorter ones before the longer, and then their values.

use std::ops::Range;

use jiter::{Jiter, Peek};

use super::{Encoding, numeric};
use crate::memory;

/// The server's parser recurses too, and this is within the least stack that it can be given.
const MOST_DEPTH: usize = 64;

const IS_SCALAR: u32 = 0x1000_0000;
const IS_OBJECT: u32 = 0x2000_0000;
const IS_ARRAY: u32 = 0x4000_0000;
/// One entry in so many has its child's end instead of its length, and says so.
const STRIDE: usize = 32;
const HAS_END: u32 = 0x8000_0000;

/// Copying so many bytes is quicker than a call of `memcpy` for fewer.
const SHORT: usize = 16;

/// As in the high bits of an entry.
#[derive(Clone, Copy)]
#[repr(u32)]
enum Kind {
    String,
    Numeric,
    False,
    True,
    Null,
    Container,
}

#[derive(Clone, Copy)]
struct Node {
    kind: Kind,
    /// For a container, its first word. For a key, a number that grows.
    header: u32,
    /// Its bytes, or its children.
    start: u32,
    length: u32,
}

/// One document at a time.
#[derive(Default)]
pub struct Document {
    /// The document, and then the strings that had escapes and the numbers.
    bytes: Vec<u8>,
    /// The children of the containers that have ended, and of those that have not.
    children: Vec<Node>,
    open: Vec<Node>,
    /// Where the parser reads the document.
    address: Range<usize>,
    /// For the parser.
    unescaped: Vec<u8>,
}

/// Whether the server's parser would accept it.
pub fn is_valid(text: &[u8]) -> bool {
    let mut parser = Jiter::new(text);
    let is_shallow = || text.len() <= 2 * MOST_DEPTH || depth_of(text) <= MOST_DEPTH;
    parser.next_skip().and_then(|()| parser.finish()).is_ok() && is_shallow()
}

/// Of a valid document.
fn depth_of(text: &[u8]) -> usize {
    let (mut bytes, mut is_in_string, mut depth, mut most) = (text.iter(), false, 0, 0);
    while let Some(byte) = bytes.next() {
        match (byte, is_in_string) {
            (b'\\', _) => _ = bytes.next(),
            (b'"', _) => is_in_string = !is_in_string,
            (b'[' | b'{', false) => (depth, most) = (depth + 1, most.max(depth + 1)),
            (b']' | b'}', false) => depth -= 1,
            _ => {}
        }
    }
    most
}

impl Document {
    /// Puts the contents of a `jsonb` in `out`.
    pub fn convert(&mut self, text: &[u8], encoding: Encoding, out: &mut Vec<u8>) -> Option<()> {
        // The parser makes UTF-8 of such an escape, and no text may have a zero.
        let is_doubtful =
            |at: usize| encoding != Encoding::Utf8 || text[at..].starts_with(b"\\u0000");
        if memchr::memchr_iter(b'\\', text)
            .any(|at| text.get(at + 1) == Some(&b'u') && is_doubtful(at))
        {
            return None;
        }
        // Each value takes at least two characters, of which none becomes more than six bytes.
        let (nodes, size) = (text.len() / 2 + 2, 7 * text.len() + 4 * SHORT);
        memory::try_empty(&mut self.bytes, size)?;
        memory::try_empty(&mut self.children, nodes)?;
        memory::try_empty(&mut self.open, nodes)?;
        memory::try_empty(&mut self.unescaped, text.len())?;
        memory::try_empty(out, size)?;
        self.bytes.extend_from_slice(text);
        self.address = text.as_ptr().addr()..text.as_ptr().addr() + text.len();

        let mut parser = Jiter::with_tape(text, std::mem::take(&mut self.unescaped));
        let first = parser.peek().ok()?;
        let mut root = self.read(&mut parser, first, 0)?;
        parser.finish().ok()?;
        self.unescaped = parser.into_tape();
        if !matches!(root.kind, Kind::Container) {
            self.open.push(root);
            root = self.end_array(0, IS_SCALAR);
        }
        self.bytes.extend_from_slice(&[0; SHORT]);
        self.write(root, out);
        Some(())
    }

    #[inline]
    fn add_string(&mut self, text: &str) -> Node {
        let mut start = text.as_ptr().addr().wrapping_sub(self.address.start);
        if start >= self.address.len() {
            start = self.bytes.len();
            self.bytes.extend_from_slice(text.as_bytes());
        }
        Node { kind: Kind::String, header: 0, start: start as u32, length: text.len() as u32 }
    }

    #[inline(always)]
    fn read(&mut self, parser: &mut Jiter<'_>, peek: Peek, depth: usize) -> Option<Node> {
        let empty = |kind| Node { kind, header: 0, start: 0, length: 0 };
        match peek {
            Peek::String => Some(self.add_string(parser.known_str().ok()?)),
            Peek::Array | Peek::Object if depth == MOST_DEPTH => None,
            Peek::Array => self.read_array(parser, depth + 1),
            Peek::Object => self.read_object(parser, depth + 1),
            Peek::Null => parser.known_null().map(|()| empty(Kind::Null)).ok(),
            Peek::True => parser.known_bool(peek).map(|_| empty(Kind::True)).ok(),
            Peek::False => parser.known_bool(peek).map(|_| empty(Kind::False)).ok(),
            _ => {
                let start = self.bytes.len() as u32;
                numeric::write_json_number(parser.known_number_bytes(peek).ok()?, &mut self.bytes)?;
                Some(Node {
                    start,
                    length: self.bytes.len() as u32 - start,
                    ..empty(Kind::Numeric)
                })
            }
        }
    }

    fn read_array(&mut self, parser: &mut Jiter<'_>, depth: usize) -> Option<Node> {
        let (first, mut next) = (self.open.len(), parser.known_array().ok()?);
        while let Some(peek) = next {
            let element = self.read(parser, peek, depth)?;
            self.open.push(element);
            next = parser.array_step().ok()?;
        }
        Some(self.end_array(first, 0))
    }

    fn read_object(&mut self, parser: &mut Jiter<'_>, depth: usize) -> Option<Node> {
        let first = self.open.len();
        let mut next = parser.known_object().ok()?.map(|key| self.add_string(key));
        while let Some(key) = next {
            self.open.push(Node { header: self.open.len() as u32, ..key });
            let peek = parser.peek().ok()?;
            let value = self.read(parser, peek, depth)?;
            self.open.push(value);
            next = parser.next_key().ok()?.map(|key| self.add_string(key));
        }
        Some(self.end_object(first))
    }

    fn end_array(&mut self, first: usize, flags: u32) -> Node {
        let (start, length) = (self.children.len() as u32, (self.open.len() - first) as u32);
        self.children.extend(self.open.drain(first..));
        Node { kind: Kind::Container, header: IS_ARRAY | flags | length, start, length }
    }

    fn end_object(&mut self, first: usize) -> Node {
        let Self { bytes, children, open, .. } = self;
        let order = |a: &[Node; 2], b: &[Node; 2]| {
            a[0].length
                .cmp(&b[0].length)
                .then_with(|| a[0].within(bytes).iter().cmp(b[0].within(bytes)))
        };
        let (pairs, start) = (open[first..].as_chunks_mut().0, children.len() as u32);
        let mut count = pairs.len();
        // What the server has written is in order already.
        if !pairs.is_sorted_by(|a, b| order(a, b).is_lt()) {
            pairs.sort_unstable_by(|a, b| order(a, b).then(a[0].header.cmp(&b[0].header)));
            count = 0;
            for next in 0..pairs.len() {
                // Of equal keys, the last one counts.
                pairs[count] = pairs[next];
                count += usize::from(
                    pairs.get(next + 1).is_none_or(|later| order(&pairs[next], later).is_ne()),
                );
            }
        }
        (0..2).for_each(|half| children.extend(pairs[..count].iter().map(|pair| pair[half])));
        open.truncate(first);
        let length = children.len() as u32 - start;
        Node { kind: Kind::Container, header: IS_OBJECT | (length / 2), start, length }
    }

    #[inline(always)]
    fn copy(&self, scalar: Node, out: &mut Vec<u8>) {
        match scalar.length as usize {
            length @ ..=SHORT => {
                out.extend_from_slice(&self.bytes[scalar.start as usize..][..SHORT]);
                out.truncate(out.len() - SHORT + length);
            }
            _ => out.extend_from_slice(scalar.within(&self.bytes)),
        }
    }

    fn write(&self, container: Node, out: &mut Vec<u8>) {
        let align = |out: &mut Vec<u8>| out.resize(out.len().next_multiple_of(4), 0);
        align(out);
        out.extend_from_slice(&container.header.to_le_bytes());
        let (entries, children) = (out.len(), container.within(&self.children));
        let data = entries + 4 * children.len();
        out.resize(data, 0);
        for (number, &child) in children.iter().enumerate() {
            let start = out.len();
            match child.kind {
                Kind::Container => self.write(child, out),
                Kind::Numeric => {
                    align(out);
                    out.extend_from_slice(&((4 + child.length) << 2).to_le_bytes());
                    self.copy(child, out);
                }
                _ => self.copy(child, out),
            }
            let size = match number % STRIDE {
                0 => HAS_END | (out.len() - data) as u32,
                _ => (out.len() - start) as u32,
            };
            out[entries + 4 * number..][..4]
                .copy_from_slice(&((child.kind as u32) << 28 | size).to_le_bytes());
        }
    }
}

impl Node {
    #[inline]
    fn within<T>(self, all: &[T]) -> &[T] {
        &all[self.start as usize..][..self.length as usize]
    }
}
