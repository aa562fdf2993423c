//! COPY's value parsers against the server's input and receive functions, on seeded spellings.
//!
//! `BULKHEAP_FUZZ_ROUNDS` makes a longer run.

use fastrand::Rng;
use harness::{Cluster, Twin, Way};

use crate::fixtures::fuzz_rounds;

const NULLS: usize = 64;

type Spelling = fn(&mut Rng) -> String;

fn pick(rng: &mut Rng, options: &[&str]) -> String {
    options[rng.usize(..options.len())].to_owned()
}

/// With many zeros, fives and nines, where digits are dropped and carried.
fn digits(rng: &mut Rng, most: usize) -> String {
    let alphabet = pick(rng, &["0123456789", "0123456789", "09", "9", "0005", "459"]);
    (0..rng.usize(..=most))
        .map(|_| rng.choice(alphabet.as_bytes()).map_or('0', |&it| it.into()))
        .collect()
}

fn integer(rng: &mut Rng) -> String {
    if rng.bool() {
        let limit = 1i128 << rng.choice([15, 31, 63, 64]).unwrap();
        return ((limit + rng.i128(-2..=2)) * rng.choice([1, -1]).unwrap()).to_string();
    }
    let most = rng.choice([4, 9, 21]).unwrap();
    pick(rng, &["", "", "-", "+"]) + &digits(rng, most)
}

fn decimal(rng: &mut Rng) -> String {
    let [whole, fraction] = [(); 2].map(|()| rng.choice([2, 6, 21]).unwrap());
    let point = pick(rng, &[".", ".", ".", ""]);
    pick(rng, &["", "", "-", "+"]) + &digits(rng, whole) + &point + &digits(rng, fraction)
}

fn float(rng: &mut Rng) -> String {
    match rng.u8(..8) {
        0 => format!("{:e}", f64::from_bits(rng.u64(..))),
        1 => format!("{:e}", f32::from_bits(rng.u32(..))),
        // Halfway between two of the narrow kind, which rounding twice gets wrong.
        2 => {
            let low = rng.u32(0x3000_0000..0x5000_0000);
            let half = (f64::from(f32::from_bits(low)) + f64::from(f32::from_bits(low + 1))) / 2.0;
            format!("{half:.70}{}", rng.u8(..2))
        }
        3 => {
            format!("{}e{}", decimal(rng), rng.choice([-324, -308, -45, -38, 0, 38, 308]).unwrap())
        }
        4 => pick(
            rng,
            &["NaN", "-inf", "Infinity", "1e", "0x1p3", "0e999", "1e-999", "9007199254740993"],
        ),
        _ => decimal(rng),
    }
}

fn date(rng: &mut Rng) -> String {
    match rng.u8(..4) {
        // Days on which the zones below change their clocks.
        0 => pick(
            rng,
            &["2021-03-14", "2021-11-07", "2021-04-04", "2021-10-03", "2011-12-30", "1883-11-18"],
        ),
        1 => {
            pick(rng, &["0000", "0001", "0069", "1900", "2000", "2100", "9999"])
                + &pick(rng, &["-01-01", "-02-29", "-12-31"])
        }
        _ => format!("{}-{:02}-{:02}", rng.u32(1850..2100), rng.u32(..14), rng.u32(..33)),
    }
}

fn timestamp(rng: &mut Rng) -> String {
    let hour = if rng.bool() { rng.u32(..4) } else { rng.u32(..25) };
    let parts = [
        format!("{}{hour:02}:{:02}", pick(rng, &[" ", "T"]), rng.u32(..61)),
        format!(":{:02}", rng.u32(45..61)),
        format!(".{}", digits(rng, 10)),
    ];
    let zones = [
        "Z",
        "+00",
        "-08",
        "+05:30",
        "-0330",
        " +0100",
        " -01",
        "+15:59",
        "+16",
        "-01:60",
        " UTC",
        "+01:02:03",
    ];
    let zone = if rng.bool() { pick(rng, &zones) } else { String::new() };
    date(rng) + &parts[..rng.usize(..6).min(3)].concat() + &zone
}

fn hex(rng: &mut Rng, length: usize) -> String {
    (0..length).map(|_| char::from(*rng.choice(b"0123456789abcdefABCDEF").unwrap())).collect()
}

fn uuid(rng: &mut Rng) -> String {
    let plain = [8, 4, 4, 4, 12].map(|length| hex(rng, length)).join(&pick(rng, &["-", "-", ""]));
    pick(rng, &["@", "@", "@", "{@}", "urn:uuid:@"]).replace('@', &plain)
}

fn bytea(rng: &mut Rng) -> String {
    let length = rng.usize(..80);
    pick(rng, &["\\x", "\\x", "\\x", "", "\\X", "\\x0x", "\\001"]) + &hex(rng, length)
}

fn text(rng: &mut Rng) -> String {
    let most = rng.choice([7, 7, 150]).unwrap();
    (0..rng.usize(..most)).map(|_| pick(rng, &["a", "b", " ", "é", "日", "😀"])).collect()
}

fn boolean(rng: &mut Rng) -> String {
    let word = pick(
        rng,
        &["t", "f", "true", "false", "yes", "no", "y", "n", "on", "off", "1", "0", "o", "tr"],
    );
    word.chars().map(|it| if rng.bool() { it.to_ascii_uppercase() } else { it }).collect()
}

const TYPES: &[(&[&str], Spelling)] = &[
    (&["int2", "int4", "int8"], integer),
    (&["float4", "float8"], float),
    (
        &[
            "numeric",
            "numeric(15, 2)",
            "numeric(5)",
            "numeric(4, 4)",
            "numeric(38, 17)",
            "numeric(90, 64)",
        ],
        decimal,
    ),
    (&["date"], date),
    (&["timestamp", "timestamp(0)", "timestamptz", "timestamptz(3)"], timestamp),
    (&["uuid"], uuid),
    (&["bytea"], bytea),
    (&["text", "varchar(4)", "char(4)", "char(130)", "bpchar"], text),
    (&["bool"], boolean),
];

fn mutate(rng: &mut Rng, text: String) -> String {
    let mut characters: Vec<char> = text.chars().collect();
    let (at, other) = (rng.usize(..=characters.len()), *rng.choice(b" 09.-+:_/eTZx").unwrap());
    match rng.u8(..12) {
        0 => characters.insert(at, other.into()),
        1 if at < characters.len() => characters[at] = other.into(),
        2 if at < characters.len() => _ = characters.remove(at),
        _ => {}
    }
    characters.into_iter().collect()
}

/// The first line is always the server's to read. The last ones let a value be read by words.
fn as_csv<'a>(values: impl IntoIterator<Item = &'a String>) -> Vec<u8> {
    let lines: String = values.into_iter().map(|value| format!("\"{value}\"\n")).collect();
    format!("\n{lines}{}", "\n".repeat(NULLS)).into()
}

fn as_binary<'a>(values: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let row = |value: &[u8]| [&[0, 1], &(value.len() as u32).to_be_bytes()[..], value].concat();
    [
        b"PGCOPY\n\xFF\r\n\0\0\0\0\0\0\0\0\0".into(),
        values.into_iter().flat_map(row).collect::<Vec<_>>(),
        [0, 1, 0xFF, 0xFF, 0xFF, 0xFF].repeat(NULLS),
    ]
    .concat()
}

/// In storage of the same transaction, heap puts no later row into an earlier page.
#[track_caller]
fn reload(twin: &mut Twin, sql: &str, data: &[u8]) {
    twin.run("BEGIN; TRUNCATE t");
    twin.copy(sql, data).unwrap();
    twin.run("COMMIT");
    twin.same_pages("t");
}

fn compare_type(twin: &mut Twin, rng: &mut Rng, name: &str, spell: Spelling) {
    const CSV: &str = "COPY t FROM STDIN CSV";
    const BINARY: &str = "COPY t FROM STDIN BINARY";
    twin.run(&format!("DROP TABLE IF EXISTS t; CREATE TABLE t (v {name})"));
    let mut spelling = || {
        let text = spell(rng);
        mutate(rng, text)
    };
    let values: Vec<_> = (0..120).map(|_| spelling()).collect();
    let valid: Vec<_> =
        values.iter().filter(|&value| twin.copy(CSV, &as_csv([value])).is_ok()).collect();
    reload(twin, CSV, &as_csv(valid.iter().copied()));
    assert!(
        valid.len() > 5 && twin.ours.last_load().parsed_rows == (valid.len() + NULLS) as i64,
        "{name}"
    );

    let send =
        twin.stock.text(&format!("SELECT typsend FROM pg_type WHERE oid = '{name}'::regtype"));
    let sent =
        twin.stock.client.query(&format!("SELECT {send}(v) FROM t WHERE v IS NOT NULL"), &[]);
    let mut sent: Vec<Vec<u8>> = sent.unwrap().iter().map(|row| row.get(0)).collect();
    reload(twin, BINARY, &as_binary(sent.iter().map(Vec::as_slice)));
    assert_eq!(twin.ours.last_load().parsed_rows, (sent.len() + NULLS) as i64);
    sent.retain_mut(|value| {
        let at = rng.usize(..=value.len());
        match (value.get_mut(at), rng.u8(..6)) {
            (None, _) => value.push(0),
            (Some(_), 0) => value.truncate(at),
            (Some(byte), 1 | 2) => *byte = byte.wrapping_add(rng.choice([1, 255]).unwrap()),
            (Some(byte), _) => *byte = rng.choice([0, 0x27, 0x40, 0x7F, 0x80, 0xFF]).unwrap(),
        }
        twin.copy(BINARY, &as_binary([value.as_slice()])).is_ok()
    });
    reload(twin, BINARY, &as_binary(sent.iter().map(Vec::as_slice)));
}

#[test]
fn each_spelling_gets_the_servers_bytes_or_its_error() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    for round in fuzz_rounds() {
        let rng = &mut Rng::with_seed(round);
        for &(names, spell) in TYPES {
            for name in names {
                let zone =
                    pick(rng, &["America/New_York", "Australia/Lord_Howe", "Pacific/Apia", "UTC"]);
                let order = pick(rng, &["MDY", "DMY", "YMD"]);
                twin.run(&format!("SET TimeZone = '{zone}'; SET DateStyle = 'SQL, {order}'"));
                compare_type(twin, rng, name, spell);
            }
        }
    }
}

#[test]
fn a_numeric_drops_the_same_zero_digits_as_the_server() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    let numbers = twin.stock.copy_out(
        "COPY (WITH d (digit) AS (VALUES ('0000'), ('0001'), ('1000'), ('9999'))
             SELECT concat(sign, a.digit, b.digit, c.digit, '.', d.digit)
             FROM unnest('{+,-}'::text[]) AS sign, d AS a, d AS b, d AS c, d) TO STDOUT",
    );
    let numbers: Vec<_> = str::from_utf8(&numbers).unwrap().lines().map(String::from).collect();
    for name in ["numeric", "numeric(15, 2)", "numeric(13)"] {
        twin.run(&format!("DROP TABLE IF EXISTS t; CREATE TABLE t (v {name})"));
        reload(twin, "COPY t FROM STDIN CSV", &as_csv(&numbers));
        assert_eq!(twin.ours.last_load().parsed_rows, (numbers.len() + NULLS) as i64);
    }
}

#[test]
fn local_times_follow_each_change_of_the_clocks() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run("CREATE TABLE t (v timestamptz)");
    let times = twin.stock.copy_out(
        "COPY (SELECT generate_series(timestamp '2011-01-01', '2012-01-01', '29 minutes')
             UNION ALL SELECT generate_series(timestamp '1880-01-01', '2060-01-01', '7 days 1 hour')) TO STDOUT",
    );
    for zone in
        ["America/New_York", "America/Sao_Paulo", "Australia/Lord_Howe", "Pacific/Apia", "<Z>5"]
    {
        twin.run(&format!("SET TimeZone = '{zone}'; TRUNCATE t"));
        twin.copy("COPY t FROM STDIN", &[&times, b"2020-01-01 00:00Z\n".as_slice()].concat())
            .unwrap();
        twin.was_batched();
        twin.same_rows("t");
    }
}
