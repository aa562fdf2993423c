//! Splitting a line of the text or CSV format into fields.

use super::fields::{Form, Span};
use super::specials::{self, Block, Needles, Specials};
use super::{Extent, Fields};

/// How lines end. COPY learns that from the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eol {
    Nl,
    Cr,
    CrNl,
}

#[derive(Clone, Copy, Debug)]
pub struct Csv {
    pub quote: u8,
    pub escape: u8,
}

/// COPY's options.
#[derive(Clone, Debug)]
pub struct Dialect {
    pub delimiter: u8,
    /// `None` for the text format.
    pub csv: Option<Csv>,
    pub null: Vec<u8>,
    pub default: Option<Vec<u8>>,
}

#[derive(Clone)]
pub struct LineSplitter {
    dialect: Dialect,
    /// No longer field is a marker.
    marker_length: usize,
    needles: Needles,
    uses_vectors: bool,
    /// One for each field.
    spans: Box<[Span]>,
    decoded: Vec<u8>,
}

impl LineSplitter {
    /// For lines of so many fields. `None` if a byte has two meanings in the dialect.
    pub fn new(dialect: Dialect, fields: usize, may_use_vectors: bool) -> Option<Self> {
        let Csv { quote, escape } = dialect.csv.unwrap_or(Csv { quote: b'\\', escape: b'\\' });
        let ends = [dialect.delimiter, b'\n', b'\r'];
        if fields == 0 || ends.contains(&quote) || ends.contains(&escape) {
            return None;
        }
        #[cfg(target_arch = "x86_64")]
        let has_vectors = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi1");
        #[cfg(not(target_arch = "x86_64"))]
        let has_vectors = false;
        Some(Self {
            needles: [dialect.delimiter, b'\n', b'\r', quote, escape],
            marker_length: dialect.null.len().max(dialect.default.as_ref().map_or(0, Vec::len)),
            dialect,
            uses_vectors: may_use_vectors && has_vectors,
            spans: vec![Span::default(); fields].into(),
            decoded: Vec::new(),
        })
    }

    /// Splits the first line of `input`, which is under 4 GB, if it is whole and ordinary.
    #[inline]
    #[allow(unsafe_code)]
    pub fn split(&mut self, input: &[u8], eol: Eol) -> Option<Extent> {
        if self.uses_vectors {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the processor has those instructions.
            return unsafe { self.split_with_avx2(input, eol) };
        }
        self.split_portably(input, eol)
    }

    #[inline(never)]
    fn split_portably(&mut self, input: &[u8], eol: Eol) -> Option<Extent> {
        let needles = self.needles;
        self.split_with(input, eol, |block| specials::find_portably(block, needles))
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,bmi1")]
    fn split_with_avx2(&mut self, input: &[u8], eol: Eol) -> Option<Extent> {
        let needles = self.needles;
        self.split_with(input, eol, |block| specials::find_with_avx2(block, needles))
    }

    #[inline(always)]
    fn split_with(
        &mut self,
        input: &[u8],
        eol: Eol,
        find: impl Fn(&Block) -> u64,
    ) -> Option<Extent> {
        // Before 18 this ends the data in CSV too.
        if input.starts_with(b"\\.") {
            return None;
        }
        let (marker_length, delimiter) = (self.marker_length, self.dialect.delimiter);
        let Self { dialect, spans, decoded, .. } = self;
        let line_break = if eol == Eol::Nl { b'\n' } else { b'\r' };
        let mut specials = Specials::new(input, find);
        let (mut start, mut lines, last) = (0, 1, spans.len() - 1);
        decoded.clear();
        for (number, span) in spans.iter_mut().enumerate() {
            let terminator = if number < last { delimiter } else { line_break };
            let mut end = specials.next()?;
            if input[end] == terminator {
                let marker =
                    (end - start <= marker_length).then(|| dialect.marker(&input[start..end]));
                *span = Span::new(start, end, marker.flatten().unwrap_or(Form::Plain));
                start = end + 1;
                continue;
            }
            // The quotes and escapes that will not be part of the value.
            let mut marks = 0;
            while input[end] != terminator {
                match dialect.csv {
                    Some(csv) if input[end] == csv.quote => {
                        marks += csv.skip_quoted(input, &mut specials, line_break, &mut lines)?;
                    }
                    Some(csv) if input[end] == csv.escape => {}
                    None if input[end] == b'\\' => match *input.get(end + 1)? {
                        b'.' | b'\r' | b'\n' => return None,
                        next if next == b'\\' || next == dialect.delimiter => _ = specials.next(),
                        _ => {}
                    },
                    _ => return None,
                }
                end = specials.next()?;
            }
            let (raw, from) = (&input[start..end], decoded.len());
            let marker = (marks == 0).then(|| dialect.marker(raw)).flatten();
            *span = match dialect.csv {
                _ if marker.is_some() => Span::new(start, end, marker?),
                Some(_) if marks == 0 => Span::new(start, end, Form::Plain),
                Some(Csv { quote, .. })
                    if marks == 2 && raw.first() == Some(&quote) && raw.last() == Some(&quote) =>
                {
                    Span::new(start + 1, end - 1, Form::Plain)
                }
                Some(csv) => {
                    decoded.try_reserve(raw.len()).ok()?;
                    csv.unquote(raw, decoded);
                    Span::new(from, decoded.len(), Form::Decoded)
                }
                None => {
                    decoded.try_reserve(raw.len()).ok()?;
                    unescape(raw, decoded)?;
                    Span::new(from, decoded.len(), Form::Decoded)
                }
            };
            start = end + 1;
        }
        // The server looks past a carriage return before it ends the line.
        let size = match eol {
            Eol::Nl => start,
            Eol::Cr => input.get(start).and(Some(start))?,
            Eol::CrNl => (input.get(start) == Some(&b'\n')).then_some(start + 1)?,
        };
        Some(Extent { text_length: start - 1, size, lines })
    }

    /// The fields of the line that was last split, from the same input.
    #[inline(always)]
    pub fn fields<'a>(&'a self, input: &'a [u8]) -> Fields<'a> {
        Fields { spans: &self.spans, input, decoded: &self.decoded }
    }
}

impl Dialect {
    /// The value that its marker for a default would be, if it were none. `None` leaves such a row to
    /// the server.
    pub fn default_text(&self) -> Option<Vec<u8>> {
        let (marker, mut text) = (self.default.as_ref()?, Vec::new());
        if self.csv.is_some() {
            return Some(marker.clone());
        }
        // A backslash at its end would escape the delimiter, so no field has such a marker.
        (!marker.ends_with(b"\\")).then(|| unescape(marker, &mut text))??;
        Some(text)
    }

    #[inline(always)]
    fn marker(&self, raw: &[u8]) -> Option<Form> {
        // A marker is too short to be worth a call of `memcmp`.
        let is = |marker: &[u8]| raw.len() == marker.len() && raw.iter().eq(marker);
        if is(&self.null) {
            Some(Form::Null)
        } else {
            self.default.as_deref().is_some_and(is).then_some(Form::Default)
        }
    }
}

impl Csv {
    /// Goes from an opening quote to the closing one, and returns how many marks that passed.
    #[inline(always)]
    fn skip_quoted(
        self,
        input: &[u8],
        specials: &mut impl Iterator<Item = usize>,
        line_break: u8,
        lines: &mut u64,
    ) -> Option<usize> {
        let mut marks = 2;
        loop {
            let at = specials.next()?;
            if input[at] == self.escape && self.is_escapable(*input.get(at + 1)?) {
                specials.next();
                marks += 1;
            } else if input[at] == self.quote {
                return Some(marks);
            } else if input[at] == line_break {
                *lines += 1;
            }
        }
    }

    #[inline(always)]
    fn is_escapable(self, byte: u8) -> bool {
        byte == self.quote || byte == self.escape
    }

    fn unquote(self, raw: &[u8], out: &mut Vec<u8>) {
        let (mut bytes, mut is_quoted) = (raw.iter().copied().peekable(), false);
        while let Some(byte) = bytes.next() {
            if is_quoted
                && byte == self.escape
                && let Some(escaped) = bytes.next_if(|&next| self.is_escapable(next))
            {
                out.push(escaped);
            } else if byte == self.quote {
                is_quoted = !is_quoted;
            } else {
                out.push(byte);
            }
        }
    }
}

/// `None` for a byte given by its number, which might not be valid in the database's encoding.
fn unescape(mut raw: &[u8], out: &mut Vec<u8>) -> Option<()> {
    while let Some(at) = memchr::memchr(b'\\', raw) {
        out.extend_from_slice(&raw[..at]);
        out.push(match raw[at + 1] {
            b'0'..=b'7' | b'x' => return None,
            b'b' => 0x08,
            b'f' => 0x0C,
            b'n' => b'\n',
            b'r' => b'\r',
            b't' => b'\t',
            b'v' => 0x0B,
            other => other,
        });
        raw = &raw[at + 2..];
    }
    out.extend_from_slice(raw);
    Some(())
}
