//! COPY's splitting of lines and rows against the server's, on both the vector and the portable path.
//!
//! `BULKHEAP_FUZZ_ROUNDS` makes a longer run.

use std::io::Write;

use fastrand::Rng;
use harness::{Cluster, Twin, Way};

use crate::fixtures::{fuzz_rounds, workers};

const TABLE: &str = "CREATE TABLE t (n serial, a text DEFAULT 'a' CHECK (a <> 'aaa'), b varchar(300), c text DEFAULT 'c')";
const ROWS: &str = "WITH gone AS (DELETE FROM t RETURNING *) SELECT * FROM gone ORDER BY n";
const BUFFER_SIZE: usize = 65536;

struct Format {
    options: String,
    delimiter: &'static str,
    /// The quote and the escape.
    csv: Option<(&'static str, &'static str)>,
    eol: &'static str,
}

impl Format {
    fn new(rng: &mut Rng, version: i64) -> Self {
        let delimiter = rng.choice([",", "\t", "|"]).unwrap();
        let csv = rng
            .choice([
                None,
                None,
                Some(("\"", "\"")),
                Some(("\"", "\"")),
                Some(("\"", "\\")),
                Some(("'", "\"")),
                Some(("\\", ",")),
            ])
            .unwrap();
        let mut options = format!("DELIMITER '{delimiter}'");
        if let Some((quote, escape)) = csv {
            options += &format!(", FORMAT csv, QUOTE $${quote}$$, ESCAPE $${escape}$$");
        }
        for (option, is_known) in [
            (rng.choice(["NULL 'N'", "NULL ''", "NULL '\\N'"]).unwrap(), true),
            ("FORCE_NULL (a, b)", csv.is_some()),
            ("FORCE_NOT_NULL (b, c)", csv.is_some()),
            ("HEADER", csv.is_some() || version >= 15),
            ("DEFAULT 'D'", version >= 16),
            ("ON_ERROR ignore, LOG_VERBOSITY verbose", version >= 17),
            (rng.choice(["ENCODING latin1", "ENCODING sjis"]).unwrap(), true),
        ] {
            if is_known && rng.u8(..4) == 0 {
                options += &format!(", {option}");
            }
        }
        Self { options, delimiter, csv, eol: rng.choice(["\n", "\n", "\r\n", "\r"]).unwrap() }
    }

    fn field(&self, rng: &mut Rng) -> String {
        const PIECES: &[&str] = &[
            "a",
            "a",
            "N",
            "D",
            "é",
            ".",
            ",",
            "\t",
            "|",
            "\"",
            "'",
            "\\",
            "\n",
            "\r",
            "some more ordinary text",
        ];
        let most = rng.choice([2, 5, 40]).unwrap();
        let pieces: Vec<_> = (0..rng.usize(..most)).map(|_| *rng.choice(PIECES).unwrap()).collect();
        let encode = |encode: &dyn Fn(&str) -> String| {
            pieces.iter().map(|&piece| encode(piece)).collect::<String>()
        };
        match (self.csv, rng.u8(..40)) {
            (_, 0) => pieces.concat(),
            (_, 1) => rng
                .choice(["\\.", "\\101", "\\xc3", "\\x", "\\\n", "\"\"x\"\"", "aaa"])
                .unwrap()
                .to_owned(),
            (_, 2..12) => rng.choice(["", "N", "\\N", "a", "ordinary"]).unwrap().to_owned(),
            (Some((quote, escape)), _) => {
                let inside = encode(&|piece| {
                    format!("{}{piece}", if [quote, escape].contains(&piece) { escape } else { "" })
                });
                format!("{quote}{inside}{quote}")
            }
            (None, _) => encode(&|piece| match piece {
                "\n" => "\\n".into(),
                "\r" => "\\r".into(),
                "\t" => "\\t".into(),
                "\\" | "," | "|" => format!("\\{piece}"),
                _ => piece.into(),
            }),
        }
    }

    fn lines(&self, rng: &mut Rng, count: usize) -> String {
        (0..count)
            .map(|_| [(); 3].map(|()| self.field(rng)).join(self.delimiter) + self.eol)
            .collect()
    }
}

/// Returns how many rows we parsed, if the server accepts the input.
#[track_caller]
fn compare(twin: &mut Twin, copy: impl FnOnce(&mut Twin) -> bool) -> Option<i64> {
    let parsed = copy(twin).then(|| twin.ours.last_load().parsed_rows);
    twin.run(ROWS);
    parsed
}

#[test]
fn any_text_gets_the_servers_rows_or_its_error() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(TABLE);
    let version = twin.stock.major_version();
    for round in fuzz_rounds() {
        let (rng, mut parsed, mut refused) = (&mut Rng::with_seed(round), 0, 0);
        for case in 0..1000 {
            let format = Format::new(rng, version);
            let mut data = format.lines(rng, 6).into_bytes();
            match (rng.u8(..10), rng.usize(1..data.len())) {
                (0, at) => data.truncate(at),
                (1, at) => data[at] = rng.u8(..),
                _ => {}
            }

            twin.ours.run(&workers(u32::from(case % 5 < 2)));
            let sql = |source: &str| format!("COPY t (a, b, c) FROM {source} ({})", format.options);
            std::fs::write(cluster.data().join("input"), &data).unwrap();
            let mut has_valid_options = true;
            let from_file = |twin: &mut Twin| {
                let result = twin.same(&sql("'input'")).result;
                has_valid_options =
                    !result.as_ref().is_err_and(|failure| failure.context.is_none());
                result.is_ok()
            };
            match compare(twin, from_file) {
                Some(rows) => parsed += rows,
                None => refused += 1,
            }
            // The client's library loses its place if a COPY fails before it starts.
            if has_valid_options && case % 3 == 0 {
                compare(twin, |twin| twin.copy(&sql("STDIN"), &data).is_ok());
            }
        }
        assert!(parsed > 1000 && refused > 100, "{parsed} rows, {refused} errors");
        twin.run("TRUNCATE t");
    }
}

#[test]
fn the_buffer_may_end_at_any_byte() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(TABLE);
    let path = cluster.directory().join("input");
    let binary = |fields: &[&[u8]]| {
        let field = |bytes: &&[u8]| [&(bytes.len() as u32).to_be_bytes(), *bytes].concat();
        [vec![0, 3], fields.iter().flat_map(field).collect()].concat()
    };
    let header = b"PGCOPY\n\xFF\r\n\0\0\0\0\0\0\0\0\0";
    let binary_rows = [binary(&[b"a", "é".as_bytes(), b""]).repeat(3), vec![0xFF; 2]].concat();
    for (options, end_of_first, rest) in [
        (
            "FORMAT text",
            "\t\t\n",
            "a\\\\\t\\N\té\\n\n\\t\t\t日\nx\ty\tz\n\\.\nignored\n".as_bytes(),
        ),
        ("FORMAT text", "\t\t\r", b"a\tb\tc\rd\te\tf\rg\th\ti\r\nj"),
        (
            "FORMAT csv",
            ",,\r\n",
            "\"a\"\"\r\n\",,é\r\n\"\",\"x,\"y,\"\"\r\nx,y,z\r\naaa,,\r\n".as_bytes(),
        ),
        (
            "FORMAT csv, ESCAPE '\\', ENCODING latin1",
            ",,\n",
            b"\"\\\"\\\\\",\xE9\xE9,\"\n\"\nx,y,z\nx,y,z",
        ),
        ("FORMAT binary", "", &binary_rows),
    ] {
        let mut parsed = 0;
        for offset in 0..=rest.len() {
            let padding = |others: usize| vec![b'x'; BUFFER_SIZE - offset - others];
            let first = match end_of_first {
                "" => [header.into(), binary(&[&padding(header.len() + 14), b"", b""])].concat(),
                end => [padding(end.len()), end.into()].concat(),
            };
            std::fs::write(&path, [&first, rest].concat()).unwrap();

            let sql = format!("COPY t (a, b, c) FROM '{}' ({options})", path.display());
            parsed += compare(twin, |twin| twin.same(&sql).result.is_ok()).unwrap_or(1);
        }
        assert!(parsed > rest.len() as i64 / 2, "{options}");
    }
}

#[test]
fn a_message_may_end_at_any_byte() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run(TABLE);
    let data = "\"a\"\"\r\n\",,é\r\n".repeat(2000);
    for size in [1, 2, 7, 13, 14, 4096] {
        for session in [&mut twin.stock, &mut twin.ours] {
            let mut writer = session.client.copy_in("COPY t (a, b, c) FROM STDIN CSV").unwrap();
            for message in data.as_bytes().chunks(size) {
                writer.write_all(message).and_then(|()| writer.flush()).unwrap();
            }
            assert_eq!(writer.finish().unwrap(), 2000);
        }
        assert!(twin.was_batched().parsed_rows > 0);
        twin.run(ROWS);
    }
}

#[test]
fn a_damaged_binary_file_gets_the_servers_error() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run("CREATE TABLE t (n int, a text, b int[], c bool)");
    let whole = twin.stock.copy_out(
        "COPY (SELECT n, nullif('é' || n, 'é2'), ARRAY[n], n > 1 FROM generate_series(1, 3) AS n) TO STDOUT BINARY",
    );
    let mut refused = 0;
    for at in 19..whole.len() {
        let changed = |byte| [&whole[..at], &[byte], &whole[at + 1..]].concat();
        for data in [whole[..at].into(), changed(0xFF), changed(whole[at] ^ 1)] {
            refused += usize::from(
                compare(twin, |twin| twin.copy("COPY t FROM STDIN BINARY", &data).is_ok())
                    .is_none(),
            );
        }
    }
    assert!(refused > whole.len());
    assert_eq!(
        compare(twin, |twin| twin.copy("COPY t FROM STDIN BINARY", &whole).is_ok()),
        Some(3)
    );
}

#[test]
fn each_encoding_counts_its_own_characters() {
    let cluster = Cluster::start(&[]);
    let mut session = cluster.connect();
    for (number, encoding) in ["LATIN1", "EUC_JP", "SQL_ASCII"].into_iter().enumerate() {
        session.run(&format!("CREATE DATABASE d{number} TEMPLATE template0 ENCODING {encoding}"));
        let [mut stock, mut ours] = [(); 2].map(|()| cluster.connect_to(&format!("d{number}")));
        ours.run(&format!("CREATE EXTENSION bulkheap; {}", Way::ALL.settings()));
        let outcomes = [&mut stock, &mut ours].map(|session| {
            session.run("DROP TABLE IF EXISTS t; CREATE TABLE t (a char(5), b varchar(4), c text)");
            session.copy_in("COPY t FROM STDIN CSV", "é,éé,é\n".repeat(100).as_bytes()).unwrap();
            let binary = session.copy_out("COPY t TO STDOUT BINARY");
            session.copy_in("COPY t FROM STDIN BINARY", &binary).unwrap();
            let refused = session.copy_in("COPY t FROM STDIN CSV", ",,\n,ééééé,\n".as_bytes());
            (refused.unwrap_err(), session.run("SELECT *, octet_length(a) FROM t"))
        });
        assert_eq!(outcomes[0], outcomes[1]);
        assert_eq!(ours.last_load().parsed_rows, 100);
    }
}
