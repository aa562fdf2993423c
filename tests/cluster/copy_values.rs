//! COPY's value parsers against the server's input and receive functions, on seeded spellings.
//!
//! `BULKHEAP_FUZZ_ROUNDS` makes a longer run.

use fastrand::Rng;
use harness::{Cluster, Twin, Way};

use crate::fixtures::{fuzz_rounds, workers};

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

fn time(rng: &mut Rng) -> String {
    let parts = [
        format!("{:02}:{:02}", rng.choice([0, 9, 23, 23, 24]).unwrap(), rng.u32(57..61)),
        format!(":{:02}", rng.u32(57..61)),
        format!(".{}", digits(rng, 10)),
    ];
    parts[..rng.usize(1..6).min(3)].concat() + &pick(rng, &["", "", "", "", "+01", " PM"])
}

fn interval(rng: &mut Rng) -> String {
    let is_iso = rng.u8(..3) == 0;
    let units: &[&str] = match is_iso {
        true => &["Y", "M", "W", "D", "T", "H", "M", "S"],
        false => &[
            " year",
            " mons",
            " month",
            " days",
            " hour",
            " mins",
            " seconds",
            ":07:59",
            ":00:01.25",
            ":30",
        ],
    };
    let mut parts = Vec::new();
    for &unit in units {
        let (sign, most) = (pick(rng, &["", "", "", "-", "+"]), rng.choice([1, 2, 7]).unwrap());
        let fraction = if rng.u8(..8) == 0 || (unit == "S" && rng.bool()) {
            format!(".{}", digits(rng, 7))
        } else {
            String::new()
        };
        match unit {
            "T" => parts.push(unit.to_owned()),
            _ if rng.u8(..7) < 2 => {
                parts.push(format!("{sign}{}{}{fraction}{unit}", rng.u8(..10), digits(rng, most)))
            }
            _ => {}
        }
    }
    if is_iso { format!("P{}", parts.concat()) } else { parts.join(" ") }
}

fn inet(rng: &mut Rng) -> String {
    let four = |rng: &mut Rng| {
        [(); 4]
            .map(|()| pick(rng, &["0", "1", "10", "255", "127", "7", "8", "9", "256", "01"]))
            .join(".")
    };
    let groups = |rng: &mut Rng, count| {
        Vec::from_iter((0..count).map(|_| hex(rng, 4)[..rng.usize(1..5)].to_owned())).join(":")
    };
    let [before, after] = [rng.usize(..8), rng.usize(..5)];
    let address = match rng.u8(..5) {
        0 | 1 => four(rng),
        2 => groups(rng, 8),
        3 => format!("{}::{}", groups(rng, before), groups(rng, after)),
        _ => format!("{}{}{}", groups(rng, before), pick(rng, &["::", ":", "::ffff:"]), four(rng)),
    };
    address + &pick(rng, &["", "", "", "/0", "/8", "/32", "/33", "/128", "/129", "/08"])
}

fn label(rng: &mut Rng) -> String {
    pick(rng, &["new", "paid", "é", "", "NULL", "New"])
}

fn json_value(rng: &mut Rng, depth: u32) -> String {
    let string = |rng: &mut Rng| {
        let parts = [
            "a",
            "b",
            "ab",
            "é",
            "😀",
            " ",
            "\\n",
            "\\\"",
            "\\\\",
            "\\/",
            "\\u00e9",
            "\\u0061",
            "\\ud83d\\ude00",
            "a long run of plain text",
        ];
        let odd = ["\\u0000", "\\ud83d", "\\ude00", "\\ud83dx", "\\\\u0000", "\\x", "\t", "\u{7f}"];
        let part =
            |rng: &mut Rng| if rng.u8(..60) == 0 { pick(rng, &odd) } else { pick(rng, &parts) };
        format!("\"{}\"", (0..rng.usize(..3)).map(|_| part(rng)).collect::<String>())
    };
    let count = if depth == 0 && rng.u8(..6) == 0 { rng.usize(30..70) } else { rng.usize(..4) };
    let comma = pick(rng, &[",", ", ", "\n,\t"]);
    match rng.u32(depth.min(4) * 2..12) {
        0 | 1 | 4 => format!(
            "[{}]",
            Vec::from_iter((0..count).map(|_| json_value(rng, depth + 1))).join(&comma)
        ),
        2 | 3 | 5 | 6 => format!(
            "{{{}}}",
            Vec::from_iter((0..count).map(|_| format!(
                "{}: {}",
                string(rng),
                json_value(rng, depth + 1)
            )))
            .join(&comma)
        ),
        7 | 8 => string(rng),
        9 => pick(rng, &["true", "false", "null"]),
        _ => {
            let whole = if rng.bool() {
                "0".to_owned()
            } else {
                format!("{}{}", rng.u8(1..10), digits(rng, 25))
            };
            let fraction = if rng.bool() {
                format!(".{}{}", digits(rng, 25), rng.u8(..2))
            } else {
                String::new()
            };
            let exponent = pick(
                rng,
                &["", "", "", "", "", "", "e0", "E+3", "e-2", "e-07", "e-40", "e127", "e300"],
            );
            pick(rng, &["", "-"]) + &whole + &fraction + &exponent
        }
    }
}

fn json(rng: &mut Rng) -> String {
    match rng.u8(..30) {
        0 => pick(
            rng,
            &[
                "NaN",
                "-Infinity",
                "01",
                "1.",
                "-",
                "[1,]",
                "{\"a\":1,}",
                "1 2",
                "1e999999",
                "\u{feff}1",
                "\u{c}1",
            ],
        ),
        1 => {
            let depth = rng.choice([63, 64, 65, 300]).unwrap();
            "[".repeat(depth) + &"]".repeat(depth)
        }
        2 => format!("[{}1]", "1,".repeat(100)),
        _ => json_value(rng, 0),
    }
}

fn array(rng: &mut Rng, spell: Spelling) -> String {
    let count = rng.choice([0, 1, 1, 1, 2, 2, 3, 9]).unwrap();
    let (repeated, mut elements) = (spell(rng), Vec::new());
    for _ in 0..count {
        let text = if count > 2 { repeated.clone() } else { spell(rng) };
        let element = match rng.u8(..8) {
            0 => pick(rng, &["NULL", "null", "\"NULL\"", "N\\ULL"]),
            1..4 => text,
            _ => format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")),
        };
        elements.push(pick(rng, &["@", "@", "@", "@", " @", "@ ", "\t@"]).replace('@', &element));
    }
    pick(rng, &["{@}", "{@}", "{@}", "{@}", "{@}", "{@}", "{{@}}", " {@} ", "[2:3]={@}"])
        .replace('@', &elements.join(","))
}

const USER_TYPES: &str = "CREATE TYPE label AS ENUM ('new', 'paid', 'é', '', 'NULL');
    CREATE DOMAIN price AS numeric(15, 2); CREATE DOMAIN cheap AS price CHECK (VALUE < 900);
    CREATE DOMAIN document AS jsonb CHECK (VALUE <> 'true'); CREATE DOMAIN few AS text[] CHECK (cardinality(VALUE) <> 2)";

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
    (&["time", "time(2)"], time),
    (&["interval", "interval", "interval(1)"], interval),
    (&["inet"], inet),
    (&["label"], label),
    (&["json", "jsonb", "jsonb", "document"], json),
    (&["price", "cheap"], decimal),
    (&["text[]", "varchar(4)[]", "char(40)[]", "few"], |rng| array(rng, text)),
    (&["int2[]", "int8[]"], |rng| array(rng, integer)),
    (&["bool[]"], |rng| array(rng, boolean)),
    (&["price[]", "cheap[]"], |rng| array(rng, decimal)),
    (&["timestamptz[]"], |rng| array(rng, timestamp)),
    (&["interval[]"], |rng| array(rng, interval)),
    (&["uuid[]"], |rng| array(rng, uuid)),
    (&["label[]"], |rng| array(rng, label)),
    (&["jsonb[]"], |rng| array(rng, json)),
];

fn mutate(rng: &mut Rng, text: String) -> String {
    let mut characters: Vec<char> = text.chars().collect();
    let (at, other) =
        (rng.usize(..=characters.len()), *rng.choice(b" 09.-+:_/eTZx,\"{}\\").unwrap());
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
    let lines: String =
        values.into_iter().map(|value| format!("\"{}\"\n", value.replace('"', "\"\""))).collect();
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

/// Stored values have the OIDs of these, so both sides share one database, with a schema for each.
fn with_user_types(cluster: &Cluster) -> Twin {
    let mut twin = Twin::new(cluster, Way::ALL);
    twin.stock = cluster.connect_to(&twin.database);
    twin.stock
        .run(&format!("{USER_TYPES}; CREATE EXTENSION amcheck; CREATE EXTENSION pageinspect"));
    for (session, schema) in [(&mut twin.stock, "stock"), (&mut twin.ours, "ours")] {
        session.run(&format!("CREATE SCHEMA {schema}; SET search_path = {schema}, public"));
    }
    twin
}

#[test]
fn each_spelling_gets_the_servers_bytes_or_its_error() {
    let cluster = Cluster::start(&[]);
    let twin = &mut with_user_types(&cluster);
    for round in fuzz_rounds() {
        let rng = &mut Rng::with_seed(round);
        for &(names, spell) in TYPES {
            for name in names {
                let zone =
                    pick(rng, &["America/New_York", "Australia/Lord_Howe", "Pacific/Apia", "UTC"]);
                let order = pick(rng, &["MDY", "DMY", "YMD"]);
                let (style, nulls) = (pick(rng, &["postgres", "sql_standard"]), rng.u8(..5) > 0);
                twin.run(&format!("SET TimeZone = '{zone}'; SET DateStyle = 'SQL, {order}'; SET IntervalStyle = {style}; SET array_nulls = {nulls}"));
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

#[test]
fn a_domain_is_checked_in_its_turn_with_and_without_threads() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{USER_TYPES}; CREATE DOMAIN divisor AS int NOT NULL CHECK (1000 / VALUE > 0);
         CREATE TABLE t (a cheap, p point, d divisor, j document, l label[], w few)"
    ));
    let good = "1.5\t(1,2)\t7\t{\"b\": [1, 2], \"a\": null}\t{new,paid}\t{x}\n";
    for threads in [0, 1] {
        twin.run(&workers(threads));
        for (from, to) in [
            ("", ""),
            ("1.5\t(", "901\t(x"),
            ("(1,2)\t7", "x\t0"),
            ("7", "0"),
            ("7", "\\N"),
            ("7", "1001"),
            ("{x}", "{x,y}"),
        ] {
            let data = [good.repeat(9000), good.replacen(from, to, 1), good.repeat(9)].concat();
            assert_eq!(twin.copy("COPY t FROM STDIN", data.as_bytes()).is_ok(), from.is_empty());
            if from.is_empty() {
                let load = twin.was_batched();
                assert!(load.parsed_rows > 8900 && load.workers == threads as i32, "{load:?}");
            } else if twin.stock.major_version() >= 17 {
                _ = twin.copy(
                    "COPY t FROM STDIN (ON_ERROR ignore, LOG_VERBOSITY verbose)",
                    data.as_bytes(),
                );
            }
        }
        if twin.stock.major_version() >= 17 {
            // While most rows are bad only the server reads, and afterwards the threads' rows are used again.
            let data =
                [good.repeat(3000), good.replace("1.5", "999").repeat(3000), good.repeat(3000)]
                    .concat();
            assert_eq!(twin.copy("COPY t FROM STDIN (ON_ERROR ignore)", data.as_bytes()), Ok(6000));
            assert!(twin.was_batched().parsed_rows > 5700);
        }
    }
    twin.same_rows("t");
}

#[test]
fn a_label_is_read_as_its_type_stands_at_that_line() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{USER_TYPES}; CREATE TABLE t (id int, l label);
         CREATE FUNCTION rename() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN ALTER TYPE label RENAME VALUE 'new' TO 'old'; RETURN NEW; END $$;
         CREATE TRIGGER r BEFORE INSERT ON t FOR EACH ROW WHEN (NEW.id = 2) EXECUTE FUNCTION rename()"
    ));
    let data = |second: &str, third: &str| {
        ["1\tnew\n".repeat(200), second.to_owned(), third.repeat(200)].concat().into_bytes()
    };
    assert_eq!(
        twin.copy("COPY t FROM STDIN", &data("2\tnew\n", "3\tnew\n")).unwrap_err().code,
        "22P02"
    );
    twin.run("BEGIN; ALTER TYPE label ADD VALUE 'late'");
    assert_eq!(twin.copy("COPY t FROM STDIN", &data("", "3\tlate\n")).unwrap_err().code, "55P04");
    twin.run("ROLLBACK");
    twin.copy("COPY t FROM STDIN", &data("2\tnew\n", "3\told\n")).unwrap();
    assert_eq!(twin.was_batched().parsed_rows, 200);
    twin.same_rows("t");
}
