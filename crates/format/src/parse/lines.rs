//! Splitting a line of the text or CSV format into fields.

use super::fields::{Form, Span};
use super::specials::{self, Needles, STEP, Specials};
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
    /// One for each field.
    spans: Box<[Span]>,
    decoded: Vec<u8>,
}

impl LineSplitter {
    /// For lines of so many fields. `None` if a byte has two meanings in the dialect.
    pub fn new(dialect: Dialect, fields: usize) -> Option<Self> {
        let Csv { quote, escape } = dialect.csv.unwrap_or(Csv { quote: b'\\', escape: b'\\' });
        let ends = [dialect.delimiter, b'\n', b'\r'];
        if fields == 0 || ends.contains(&quote) || ends.contains(&escape) {
            return None;
        }
        Some(Self {
            needles: [dialect.delimiter, b'\n', b'\r', quote, escape],
            marker_length: dialect.null.len().max(dialect.default.as_ref().map_or(0, Vec::len)),
            dialect,

            spans: vec![Span::default(); fields].into(),
            decoded: Vec::new(),
        })
    }

    /// Splits the first line of `input`, which is under 4 GB, if it is whole and ordinary.
    #[inline(never)]
    pub fn split(&mut self, input: &[u8], eol: Eol) -> Option<Extent> {
        // Before 18 this ends the data in CSV too.
        if input.starts_with(b"\\.") {
            return None;
        }
        let (marker_length, delimiter) = (self.marker_length, self.dialect.delimiter);
        let Self { dialect, spans, decoded, .. } = self;
        let line_break = if eol == Eol::Nl { b'\n' } else { b'\r' };
        let mut specials = Specials::new(input, self.needles);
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
            let from = decoded.len();
            *span = match dialect.csv {
                Some(csv) => {
                    while input[end] == csv.escape && csv.escape != csv.quote {
                        end = specials.next()?;
                    }
                    let is_quoted = end == start && input[end] == csv.quote;
                    if input[end] == terminator {
                        Span::new(
                            start,
                            end,
                            dialect.marker(&input[start..end]).unwrap_or(Form::Plain),
                        )
                    } else if is_quoted
                        && let close = specials.next_other_than(delimiter)?
                        && input[close..].starts_with(&[csv.quote, terminator])
                    {
                        end = specials.next()?;
                        Span::new(start + 1, close, Form::Plain)
                    } else {
                        end = start
                            + csv.unquote(
                                &input[start..],
                                [delimiter, line_break],
                                decoded,
                                &mut lines,
                            )?;
                        (input[end] == terminator).then(|| specials.go_on_from(end + 1))?;
                        Span::new(from, decoded.len(), Form::Decoded)
                    }
                }
                None => {
                    while input[end] != terminator {
                        match *input[end..].first_chunk()? {
                            [b'\\', b'.' | b'\r' | b'\n'] => return None,
                            [b'\\', next] if next == b'\\' || next == delimiter => {
                                _ = specials.next()
                            }
                            [b'\\', _] => {}
                            _ => return None,
                        }
                        end = specials.next()?;
                    }
                    let raw = &input[start..end];
                    if let Some(marker) = dialect.marker(raw) {
                        Span::new(start, end, marker)
                    } else {
                        decoded.try_reserve(raw.len()).ok()?;
                        unescape(raw, decoded)?;
                        Span::new(from, decoded.len(), Form::Decoded)
                    }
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
    /// Appends the value of the field that `input` starts with, and returns the length of that.
    #[inline(never)]
    fn unquote(
        self,
        input: &[u8],
        [delimiter, line_break]: [u8; 2],
        out: &mut Vec<u8>,
        lines: &mut u64,
    ) -> Option<usize> {
        let (mut at, mut is_quoted) = (0, false);
        loop {
            out.try_reserve(STEP + 1).ok()?;
            if let Some(bytes) = input[at..].first_chunk().filter(|_| is_quoted) {
                let plain = specials::count_plain(bytes, [self.quote, self.escape, line_break]);
                out.extend_from_slice(bytes);
                out.truncate(out.len() - STEP + plain);
                at += plain;
                if plain == STEP {
                    continue;
                }
            }
            let (byte, is_escapable) =
                (*input.get(at)?, |byte| byte == self.quote || byte == self.escape);
            at += 1;
            if is_quoted && byte == self.escape && is_escapable(*input.get(at)?) {
                out.push(input[at]);
                at += 1;
            } else if byte == self.quote {
                is_quoted = !is_quoted;
            } else if !is_quoted && [delimiter, b'\r', b'\n'].contains(&byte) {
                return Some(at - 1);
            } else {
                *lines += u64::from(byte == line_break);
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
