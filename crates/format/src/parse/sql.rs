//! The tokens of a function's source, as the server's lexer would find them.

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Token<'a> {
    /// A keyword or a name, in lower case.
    Word(Vec<u8>),
    QuotedName(&'a [u8]),
    /// Without its quotes, and not unescaped.
    String(&'a [u8]),
    /// One or more operators with no space between them.
    Operators(&'a [u8]),
    /// Punctuation, or a byte of a number or a parameter.
    Byte(u8),
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

fn length_while(text: &[u8], is_in: impl Fn(u8) -> bool) -> usize {
    text.iter().take_while(|&&byte| is_in(byte)).count()
}

/// `None` if a setting or an encoding could change them, or a quote or a comment does not end.
pub fn tokens(mut text: &[u8]) -> Option<Vec<Token<'_>>> {
    let mut tokens = Vec::new();
    while !text.is_empty() {
        let (token, length) = first_token(text)?;
        token.into_iter().for_each(|token| crate::memory::push(&mut tokens, token));
        text = &text[length..];
    }
    Some(tokens)
}

/// With its length. There is none for a space or a comment.
fn first_token(text: &[u8]) -> Option<(Option<Token<'_>>, usize)> {
    let starts_comment = |at: usize| matches!(text[at..], [b'-', b'-', ..] | [b'/', b'*', ..]);
    let is_operator =
        |at: &usize| b"+-*/<>=~!@#%^&|`?".contains(&text[*at]) && !starts_comment(*at);
    Some(match *text {
        [b'-', b'-', ..] => (None, length_while(text, |byte| !b"\r\n".contains(&byte))),
        [b'/', b'*', ..] => (None, comment_length(text)?),
        [b'\'', ..] => {
            // A doubled quote reads as two strings, which is as good.
            let inner = &text[1..][..memchr::memchr(b'\'', &text[1..])?];
            let backslashes = inner.iter().rev().take_while(|&&byte| byte == b'\\').count();
            (backslashes % 2 == 0).then_some((Some(Token::String(inner)), inner.len() + 2))?
        }
        [b'"', ..] => {
            let inner = &text[1..][..memchr::memchr(b'"', &text[1..])?];
            let is_plain = !inner.contains(&b'\\') && text.get(inner.len() + 2) != Some(&b'"');
            is_plain.then_some((Some(Token::QuotedName(inner)), inner.len() + 2))?
        }
        [b'$', next, ..] if !next.is_ascii_digit() => {
            let tag =
                text.get(..length_while(&text[1..], is_in_word) + 2)?.strip_suffix(b"$")?.len() + 1;
            let inner = &text[tag..][..memchr::memmem::find(&text[tag..], &text[..tag])?];
            (Some(Token::String(inner)), inner.len() + 2 * tag)
        }
        // Before 15 a word may follow a number with no space, and later versions read some as one.
        [b'0'..=b'9', ..] => {
            let mut length = length_while(text, |byte| byte.is_ascii_digit() || byte == b'.');
            if let [b'e' | b'E', b'0'..=b'9', ..] = text[length..] {
                length += 1 + length_while(&text[length + 1..], |byte| byte.is_ascii_digit());
            }
            text.get(length)
                .is_none_or(|&next| !is_in_word(next))
                .then_some((Some(Token::Byte(b'0')), length))?
        }
        [first, ..] if is_in_word(first) => {
            let length = length_while(text, |byte| is_in_word(byte) || byte == b'$');
            (Some(Token::Word(text[..length].to_ascii_lowercase())), length)
        }
        [first, ..] if first <= b' ' => (None, 1),
        _ => match (0..text.len()).take_while(is_operator).count() {
            0 => text[0].is_ascii().then_some((Some(Token::Byte(text[0])), 1))?,
            length => (Some(Token::Operators(&text[..length])), length),
        },
    })
}

/// Comments nest.
fn comment_length(text: &[u8]) -> Option<usize> {
    let (mut depth, mut at) = (1, 2);
    while depth > 0 {
        (depth, at) = match text.get(at..at + 2)? {
            b"/*" => (depth + 1, at + 2),
            b"*/" => (depth - 1, at + 2),
            _ => (depth, at + 1),
        };
    }
    Some(at)
}

#[cfg(test)]
mod tests {
    use super::Token::*;
    use super::tokens;

    #[test]
    fn words_in_strings_and_comments_are_none() {
        let text = b"A/* from /* t */ x */'from' -- from\n$q$ $$ from $q$\"From\"<=--x\n$1";
        let found = [
            Word(b"a".into()),
            String(b"from"),
            String(b" $$ from "),
            QuotedName(b"From"),
            Operators(b"<="),
            Byte(b'$'),
            Byte(b'0'),
        ];
        assert_eq!(tokens(text).unwrap(), found);
    }

    #[test]
    fn text_with_two_readings_has_no_tokens() {
        for text in [
            &br"'\' from t --'"[..],
            b"1from t",
            b"U&\"\\0074\"",
            b"'",
            b"/*/",
            "\u{c9}".as_bytes(),
        ] {
            assert_eq!(tokens(text), None, "{}", text.escape_ascii());
        }
    }
}
