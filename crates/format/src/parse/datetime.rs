//! Dates and timestamps in ISO 8601's order, which every `DateStyle` reads alike.

use std::ops::RangeInclusive;

use super::Text;
use super::text::{POWERS_OF_TEN, non_digits};

const MICROSECONDS: i64 = 1_000_000;
const SECONDS_IN_DAY: i64 = 86_400;

/// The years 1 to 9999, in days since 2000.
const DAYS: RangeInclusive<i32> = -730_119..=2_921_939;

/// What the session's settings say of times.
pub trait TimeZone {
    /// Seconds west of UTC, at this second of a local day, if that is known.
    fn offset(&mut self, date: Date, second: u32) -> Option<i32>;
    /// Whether `Z` is UTC. Like any abbreviation, it can be redefined.
    fn is_z_utc(&mut self) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Date {
    pub year: u32,
    pub month: u32,
    pub day: u32,
}

#[inline(always)]
fn two_digits(tens: u8, ones: u8, most: u32) -> Option<u32> {
    let (tens, ones) = (u32::from(tens.wrapping_sub(b'0')), u32::from(ones.wrapping_sub(b'0')));
    (ones < 10 && tens * 10 + ones <= most).then_some(tens * 10 + ones)
}

impl Date {
    #[inline(always)]
    pub(super) fn parse(text: &[u8]) -> Option<Self> {
        let (&start, &[d1, d2]) = text.split_first_chunk()? else { return None };
        let values = u64::from_le_bytes(start) ^ u64::from_le_bytes(*b"0000-00-");
        if non_digits(values) | values & u64::from_le_bytes([0, 0, 0, 0, 0xFF, 0, 0, 0xFF]) != 0 {
            return None;
        }
        // Each byte joins the digit after it.
        let [century, _, year, _, _, month, ..] = (values * 10 + (values >> 8)).to_le_bytes();
        let (year, month) = (u32::from(century) * 100 + u32::from(year), u32::from(month));
        let day = two_digits(d1, d2, 31)?;
        let is_leap_day =
            || (month, day) == (2, 29) && year % if year % 100 == 0 { 400 } else { 4 } == 0;
        const LENGTHS: &[u32] = &[0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];
        let length = *LENGTHS.get(month as usize)?;
        (year > 0 && day > 0 && (day <= length || is_leap_day())).then_some(Self {
            year,
            month,
            day,
        })
    }

    /// Since 2000.
    #[inline(always)]
    pub fn days(self) -> i32 {
        // In years that start in March, so that a leap day comes last.
        const BEFORE_MONTH: &[u32] = &[0, 306, 337, 0, 31, 61, 92, 122, 153, 184, 214, 245, 275];
        const UNTIL_2000: i32 = 730_426;
        let years = self.year - u32::from(self.month < 3);
        let leap_days = years / 4 - years / 100 + years / 400;
        (years * 365 + leap_days + BEFORE_MONTH[self.month as usize] + self.day) as i32 - UNTIL_2000
    }
}

/// Microseconds since 2000. Without `has_zone` an offset is ignored, as the server ignores it.
#[inline(always)]
pub fn parse_timestamp(text: Text<'_>, has_zone: bool, zone: &mut impl TimeZone) -> Option<i64> {
    let (date, rest) = text.bytes().split_at_checked(10)?;
    let date = Date::parse(date)?;
    let (second, microseconds, rest) = match rest {
        [] => (0, 0, rest),
        [b' ' | b'T', ..] => parse_time(text.split_at(11).1)?,
        _ => return None,
    };
    let west = match rest {
        [] if has_zone => zone.offset(date, second)?,
        [] => 0,
        [b'Z'] => zone.is_z_utc().then_some(0)?,
        [b'+', offset @ ..] | [b' ', b'+', offset @ ..] => -parse_offset(offset)?,
        [b'-', offset @ ..] | [b' ', b'-', offset @ ..] => parse_offset(offset)?,
        _ => return None,
    };
    let seconds = i64::from(date.days()) * SECONDS_IN_DAY + i64::from(second);
    Some((seconds + if has_zone { west.into() } else { 0 }) * MICROSECONDS + microseconds)
}

/// The second of the day, the microseconds after it, and the rest of the text.
#[inline(always)]
fn parse_time(text: Text<'_>) -> Option<(u32, i64, &[u8])> {
    let &[h1, h2, b':', m1, m2, ref rest @ ..] = text.bytes() else { return None };
    let minute = two_digits(h1, h2, 23)? * 60 + two_digits(m1, m2, 59)?;
    let &[b':', s1, s2, ref rest @ ..] = rest else { return Some((minute * 60, 0, rest)) };
    let second = minute * 60 + two_digits(s1, s2, 59)?;
    let Some(fraction) = text.split_at(8).1.after(b'.') else { return Some((second, 0, rest)) };
    let (digits, rest) = fraction.split_digits();
    let fraction = digits.decimal()?;
    let microseconds = match digits.length {
        places @ 1..=6 => (fraction * POWERS_OF_TEN[6 - places]) as i64,
        // The server rounds a double. The quotient of two exact ones is what `strtod` gives it.
        places @ 7..=9 => {
            (fraction as f64 / POWERS_OF_TEN[places] as f64 * 1e6).round_ties_even() as i64
        }
        _ => return None,
    };
    Some((second, microseconds, rest.bytes()))
}

/// Microseconds since midnight.
pub fn parse_time_of_day(text: Text<'_>) -> Option<i64> {
    let (second, microseconds, []) = parse_time(text)? else { return None };
    Some(i64::from(second) * MICROSECONDS + microseconds)
}

pub fn receive_time_of_day(bytes: &[u8]) -> Option<i64> {
    Some(i64::from_be_bytes(bytes.try_into().ok()?))
        .filter(|time| (0..=SECONDS_IN_DAY * MICROSECONDS).contains(time))
}

#[inline(always)]
fn parse_offset(text: &[u8]) -> Option<i32> {
    let minutes = match *text {
        [h1, h2] => two_digits(h1, h2, 15)? * 60,
        [h1, h2, b':', m1, m2] | [h1, h2, m1, m2] => {
            two_digits(h1, h2, 15)? * 60 + two_digits(m1, m2, 59)?
        }
        _ => return None,
    };
    Some(minutes as i32 * 60)
}

/// To so many decimal places of a second, with a half going away from 2000.
#[inline(always)]
pub fn round(timestamp: i64, places: u8) -> i64 {
    if places >= 6 {
        return timestamp;
    }
    let unit = POWERS_OF_TEN[usize::from(6 - places)] as i64;
    (timestamp.abs() + unit / 2) / unit * unit * timestamp.signum()
}

#[inline(always)]
pub fn receive_date(bytes: &[u8]) -> Option<i32> {
    Some(i32::from_be_bytes(bytes.try_into().ok()?)).filter(|days| DAYS.contains(days))
}

#[inline(always)]
pub fn receive_timestamp(bytes: &[u8]) -> Option<i64> {
    let [first, last] =
        [DAYS.start(), DAYS.end()].map(|&day| i64::from(day) * SECONDS_IN_DAY * MICROSECONDS);
    Some(i64::from_be_bytes(bytes.try_into().ok()?)).filter(|time| (first..=last).contains(time))
}
