//! What needs no server. The cluster tests compare the parsers with the server's own.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::specials::find;
use super::*;

const CSV: Csv = Csv { quote: b'"', escape: b'"' };

fn splitter(csv: Option<Csv>, fields: usize) -> LineSplitter {
    let dialect = Dialect { delimiter: b',', csv, null: b"\\N".into(), default: None };
    LineSplitter::new(dialect, fields).unwrap()
}

fn awkward_bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(select(b"aaaaaaaaN.,,\"\"\\\r\n\x80\xAC".as_slice()), 0..most)
}

#[test]
fn a_run_ends_before_a_row_that_needs_the_server_and_a_thread_makes_the_same() {
    use crate::page::{Column, Layout, Storage};
    let layout = Layout::new([Column { storage: Storage::ByValue(4), align: 4 }; 2]);
    let mut parser = ChunkParser {
        splitter: Splitter::Lines(splitter(None, 2)),
        eol: Some(Eol::Nl),
        steps: [0, 1]
            .map(|column| Step { parser: Some(Parser::Int4), unchecked: None, column })
            .into(),
        unlisted: [false; 2].into(),
        overhead: 2 * TupleSpace::OVERHEAD,
        has_checks: false,
        encoding: Encoding::Utf8,
        is_z_utc: false,
        encoder: Some(Encoder { layout, required: vec![0], is_frozen: false }),
    };
    for last in ["\\N,1\n", "0x1,1\n", "1\n", "1,2"] {
        let input = format!("1,2\n3,\\N\n5,6\n{last}").into_bytes();
        let (mut maker, mut chunk) = (RunMaker::new(parser.clone()), Chunk::new(1 << 16, 2));
        (chunk.starts, chunk.text) = (100..200, [b"\n", &input[..]].concat());
        chunk.parse(&mut parser);
        let zone = &mut super::chunk::UnknownZone { is_z_utc: false };
        let (own, ahead) = (maker.make(&input, zone), chunk.run_at(100, &input).unwrap());
        for run in [own, ahead] {
            assert_eq!(
                (run.count, run.lines, run.size, run.rows.iter().count()),
                (3, 3, 13, 3),
                "{last}"
            );
        }
        assert_eq!(own.rows.bytes(), ahead.rows.bytes());
        assert!(chunk.run_at(100, b"1,2\n4,\\N\n5,6\n7").is_none());
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..crate::seeded_cases() })]

    #[test]
    fn the_search_finds_just_the_needles(block in vec(any::<u8>(), 64), at: [u8; 5]) {
        let needles = at.map(|at| block[usize::from(at) % 64]);
        let expected = block.iter().rev().fold(0, |found, byte| found << 1 | u64::from(needles.contains(byte)));
        prop_assert_eq!(find(block.first_chunk().unwrap(), needles), expected);
    }

    #[test]
    fn a_line_is_split_alike_wherever_the_input_ends(
        padding in 0..130usize,
        line in awkward_bytes(24),
        csv in select(vec![None, Some(CSV), Some(Csv { escape: b'\\', ..CSV })]),
        eol in select(vec![Eol::Nl, Eol::Cr, Eol::CrNl]),
        fields in 1..4usize,
    ) {
        let input = [vec![b'x'; padding], line, b"\r\nx".into()].concat();
        let [mut of_whole, mut of_part] = [(); 2].map(|()| splitter(csv, fields));
        let whole = of_whole.split(&input, eol);
        for end in padding..=input.len() {
            let part = of_part.split(&input[..end], eol);
            prop_assert!(part == whole || (part.is_none() && end < input.len()));
            prop_assert!(part.is_none() || (0..fields).all(|n| of_part.fields(&input).get(n) == of_whole.fields(&input).get(n)));
        }
    }

    #[test]
    fn quoted_fields_come_back_as_they_were(values in vec(awkward_bytes(100), 1..5)) {
        let quote = |value: &Vec<u8>| {
            let parts: Vec<_> = value.split(|&byte| byte == b'"').collect();
            [b"\"", &parts.join(b"\"\"".as_slice())[..], b"\""].concat()
        };
        let line = [values.iter().map(quote).collect::<Vec<_>>().join(&b','), b"\n".into()].concat();
        let mut splitter = splitter(Some(CSV), values.len());
        let lines = line.iter().filter(|&&byte| byte == b'\n').count() as u64;
        let extent = Extent { text_length: line.len() - 1, size: line.len(), lines };
        prop_assert_eq!(splitter.split(&line, Eol::Nl), Some(extent));
        prop_assert!((0..).zip(&values).all(|(n, value)| splitter.fields(&line).get(n).value() == Some(value)));
    }
}

#[test]
fn every_day_follows_the_one_before() {
    let spellings = (1..=9999).flat_map(|year| {
        (1..=12).flat_map(move |month| (1..=31).map(move |day| (year, month, day)))
    });
    let dates =
        spellings.filter_map(|(y, m, d)| Date::parse(format!("{y:04}-{m:02}-{d:02}").as_bytes()));
    assert!(dates.map(Date::days).eq(-730_119..=2_921_939));
}

struct Utc;

impl TimeZone for Utc {
    fn offset(&mut self, _: Date, _: u32) -> Option<i32> {
        Some(0)
    }

    fn is_z_utc(&mut self) -> bool {
        true
    }
}

/// The server would give the same answer for one that is declined, only later.
#[test]
fn common_spellings_are_not_left_to_the_server() {
    let money = Parser::numeric((15 << 16 | 2) + 4).unwrap();
    let times = [
        "2024-02-29",
        "2024-02-29 23:59",
        "2024-02-29T23:59:59Z",
        "2024-02-29 01:02:03.456789123+05:30",
        "2024-02-29 01:02:03.4 -0800",
    ];
    for (parser, spellings) in [
        (Parser::Bool, &["t", "FALSE", "0", "Yes"][..]),
        (Parser::Int2, &["-32768", "+7", "007"]),
        (Parser::Int8, &["9223372036854775807"]),
        (Parser::Float4, &["1.5", "-0", "3e-7"]),
        (Parser::Float8, &["0.0", ".5", "1.7976931348623157E+308"]),
        (money, &["0", "-1.5", "12.345", "9999999999999.99"]),
        (Parser::Numeric(None), &["1234567890123456.1234567890123456"]),
        (Parser::Date, &["1999-12-31"]),
        (Parser::timestamp(3, true), &times),
        (Parser::Uuid, &["A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"]),
        (Parser::Bytea, &["\\x", "\\xDEadbe", "plain"]),
        (Parser::Text(3), &["", "äöü"]),
        (Parser::Char(4), &["a", "日本"]),
        (Parser::time(3), &["00:00", "23:59:59.9999"]),
        (
            Parser::Interval,
            &["1 year 2 mons -3 days +04:05:06.7", "-00:00:01", "5 minutes", "P1DT2H3.5S"],
        ),
        (Parser::Inet, &["10.0.0.1", "10.0.0.0/8", "2001:db8::1/64", "::ffff:1.2.3.4"]),
        (Parser::Json, &[r#" {"a": [1e999, "\u0000"]} "#]),
        (
            Parser::Jsonb,
            &[r#"{"b": 0.12345678901234567890, "a": ["\ud83d\ude00", 1E+30], "b": null}"#, "7"],
        ),
        (
            Parser::array(Parser::Text(9), 25, 4, true).unwrap(),
            &["{}", r#"{a, b c,NULL,"x\"y",""}"#],
        ),
        (Parser::array(Parser::Jsonb, 3802, 4, true).unwrap(), &[r#"{"{\"a\": 1}",2}"#]),
        (Parser::labels([(b"new".into(), 16_384)]), &["new"]),
    ] {
        for text in spellings {
            let space = &mut TupleSpace::default();
            let row = &mut Row {
                tuple: space.begin(1, text.len() + TupleSpace::OVERHEAD + parser.padding(), 1000),
                datums: &mut [],
                nulls: &mut [],
                has_null: false,
                encoding: Encoding::Utf8,
                zone: &mut Utc,
                scratch: &mut Scratch::default(),
            };
            assert!(row.convert::<false>(&parser, text.as_bytes().into()).is_some(), "{text}");
        }
    }
}
