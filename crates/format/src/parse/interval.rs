//! `interval`, in the forms that every `IntervalStyle` reads alike.

use super::Text;
use super::text::POWERS_OF_TEN;

/// With so few, no field can overflow in any version.
const MOST_DIGITS: usize = 6;
const SECOND: i64 = 1_000_000;

/// From the largest to the smallest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Unit {
    Year,
    Month,
    Day,
    Hour,
    Minute,
    Second,
}

#[derive(Default)]
struct Interval {
    months: i64,
    days: i64,
    microseconds: i64,
    last: Option<Unit>,
}

struct Number {
    /// 1 or -1.
    sign: i64,
    whole: i64,
    microseconds: Option<i64>,
}

impl Number {
    /// With the rest of the text.
    fn parse(text: Text<'_>) -> Option<(Self, Text<'_>)> {
        let digits = |text| {
            Some(Text::split_digits(text)).filter(|it| (1..=MOST_DIGITS).contains(&it.0.length))
        };
        let (is_negative, text) = text.split_sign();
        let ((whole, mut rest), mut microseconds) = (digits(text)?, None);
        if let Some(after) = rest.after(b'.') {
            let fraction;
            (fraction, rest) = digits(after)?;
            microseconds = Some((fraction.decimal()? * POWERS_OF_TEN[6 - fraction.length]) as i64);
        }
        Some((
            Self {
                sign: if is_negative { -1 } else { 1 },
                whole: whole.decimal()? as i64,
                microseconds,
            },
            rest,
        ))
    }
}

impl Interval {
    /// Each unit comes at most once, and in order. Only seconds have a fraction.
    fn add(&mut self, Number { sign, whole, microseconds }: Number, unit: Unit) -> Option<()> {
        match unit {
            Unit::Year => self.months += sign * whole * 12,
            Unit::Month => self.months += sign * whole,
            Unit::Day => self.days += sign * whole,
            Unit::Hour => self.microseconds += sign * whole * 3600 * SECOND,
            Unit::Minute => self.microseconds += sign * whole * 60 * SECOND,
            Unit::Second => {
                self.microseconds += sign * (whole * SECOND + microseconds.unwrap_or(0))
            }
        }
        (self.last.replace(unit) < Some(unit) && (microseconds.is_none() || unit == Unit::Second))
            .then_some(())
    }

    /// What follows the `P` of ISO 8601.
    fn add_designators(&mut self, mut text: Text<'_>) -> Option<()> {
        let mut is_time = false;
        while self.last.is_none() || text.length > 0 {
            if let Some(rest) = text.after(b'T').filter(|_| !is_time) {
                (text, is_time) = (rest, true);
            }
            let (number, rest) = Number::parse(text).filter(|_| text.after(b'+').is_none())?;
            let unit = match (is_time, rest.bytes().first()?) {
                (false, b'Y') => Unit::Year,
                (false, b'M') => Unit::Month,
                (false, b'D') => Unit::Day,
                (true, b'H') => Unit::Hour,
                (true, b'M') => Unit::Minute,
                (true, b'S') => Unit::Second,
                _ => return None,
            };
            self.add(number, unit)?;
            text = rest.split_at(1).1;
        }
        Some(())
    }

    /// Numbers with units, and then perhaps a time of hours, minutes and seconds.
    fn add_words(&mut self, text: &[u8]) -> Option<()> {
        let mut words = text.split(|&byte| byte == b' ');
        while let Some(word) = words.next() {
            // In the SQL standard's style, a first minus holds for all that have no sign.
            (!text.starts_with(b"-") || matches!(word.first(), Some(b'+' | b'-'))).then_some(())?;
            let (number, rest) = Number::parse(word.into())?;
            if let &[b':', b'0'..=b'5', b'0'..=b'9', b':', b'0'..=b'5', b'0'..=b'9', ref end @ ..] =
                rest.bytes()
            {
                let (sign, minutes, seconds) =
                    (number.sign, rest.split_at(1).1, rest.split_at(4).1);
                let (seconds, rest) = Number::parse(seconds)?;
                (rest.length == 0 && matches!(end, [] | [b'.', ..])).then_some(())?;
                self.add(number, Unit::Hour)?;
                self.add(Number { sign, ..Number::parse(minutes)?.0 }, Unit::Minute)?;
                self.add(Number { sign, ..seconds }, Unit::Second)?;
                continue;
            }
            let name = words.next().filter(|_| rest.length == 0)?;
            let unit = match name.strip_suffix(b"s").unwrap_or(name) {
                b"year" => Unit::Year,
                b"mon" | b"month" => Unit::Month,
                b"day" => Unit::Day,
                b"hour" => Unit::Hour,
                b"min" | b"minute" => Unit::Minute,
                b"sec" | b"second" => Unit::Second,
                _ => return None,
            };
            self.add(number, unit)?;
        }
        Some(())
    }
}

fn stored(microseconds: i64, days: i32, months: i32) -> [u8; 16] {
    let [days, months] = [days, months].map(|it| u128::from(it.cast_unsigned()));
    (u128::from(microseconds.cast_unsigned()) | days << 64 | months << 96).to_le_bytes()
}

#[inline(never)]
pub fn parse(text: Text<'_>) -> Option<[u8; 16]> {
    let mut it = Interval::default();
    match text.after(b'P') {
        Some(rest) => it.add_designators(rest)?,
        None => it.add_words(text.bytes())?,
    }
    Some(stored(it.microseconds, it.days as i32, it.months as i32))
}

pub fn receive(bytes: &[u8]) -> Option<[u8; 16]> {
    let sent = u128::from_be_bytes(bytes.try_into().ok()?);
    Some(stored((sent >> 64) as i64, (sent >> 32) as i32, sent as i32))
}
