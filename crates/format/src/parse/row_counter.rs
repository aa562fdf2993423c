//! An upper bound on the rows in some input, with no parsing.

#[derive(Default)]
pub struct RowCounter {
    /// How many fields each row has, if the format is binary.
    binary_fields: Option<usize>,
    size: usize,
    newlines: usize,
    returns: usize,
    is_in_line: bool,
}

impl RowCounter {
    pub fn new(binary_fields: Option<usize>) -> Self {
        Self { binary_fields, ..Self::default() }
    }

    /// Returns the most rows that all the input so far could have.
    pub fn add(&mut self, bytes: &[u8]) -> u64 {
        self.size += bytes.len();
        self.newlines += memchr::memchr_iter(b'\n', bytes).count();
        self.returns += memchr::memchr_iter(b'\r', bytes).count();
        self.is_in_line = bytes.last().map_or(self.is_in_line, |last| !b"\r\n".contains(last));
        let lines = self.newlines.max(self.returns) + usize::from(self.is_in_line);
        self.binary_fields.map_or(lines, |fields| self.size / (2 + 4 * fields)) as u64
    }
}
