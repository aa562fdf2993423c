//! Random schedules of two sessions, whose loads are paused at chosen rows.
//!
//! Beside foreign keys, each session must wait, fail and succeed just where it does on stock. Beside
//! unique keys a load may be late, so the end may also be that of stock with a slower load.

use std::collections::VecDeque;
use std::sync::mpsc::channel;

use fastrand::Rng;
use harness::{Cluster, Session, Twin, Way, wait_until};

use super::choices::{Choices, assert_none, seeds};

/// No search can tell that it waits, so it changes nothing in how a load runs.
const PRELUDE: &str = "
    CREATE FUNCTION pause(n int) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
        IF n::text = current_setting('test.row') THEN
            PERFORM pg_advisory_xact_lock_shared(current_setting('test.gate')::int);
        END IF;
        RETURN true;
    END $$;
    CREATE FUNCTION pause_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pause(OLD.id); RETURN NULL; END';
    CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'";

#[derive(Clone, Debug)]
enum Step {
    /// A session's number, and what it runs once it is free.
    Run(usize, String),
    Resume(usize),
}

struct Case {
    tables: String,
    /// For each session, the row at which it pauses.
    pauses: [u32; 2],
    steps: Vec<Step>,
}

/// Merges the two sessions' steps, each in its own order.
fn interleave(choices: &mut Choices, mut own: [VecDeque<Step>; 2]) -> Vec<Step> {
    let mut steps = Vec::new();
    while own.iter().any(|left| !left.is_empty()) {
        steps.extend(own[choices.0.usize(..2)].pop_front());
    }
    steps
}

fn load(choices: &mut Choices, values: &str, rows: &str) -> String {
    let query = format!("SELECT n, {values} AS key FROM {rows} AS n");
    match choices.0.u8(0..4) {
        0 => format!("COPY ({query}) TO PROGRAM 'cat > rows'; COPY t (n, key) FROM 'rows'"),
        1 => format!(
            "MERGE INTO t USING ({query}) AS s ON t.key = s.key WHEN MATCHED THEN UPDATE SET n = s.n
             WHEN NOT MATCHED THEN INSERT (n, key) VALUES (s.n, s.key)"
        ),
        _ => format!("INSERT INTO t (n, key) {query}"),
    }
}

fn beside_foreign_keys(choices: &mut Choices) -> Case {
    let tables = format!(
        "CREATE TABLE parent (id int PRIMARY KEY, note text); INSERT INTO parent SELECT generate_series(1, 1000);
         CREATE TABLE t (n int CHECK (pause(n)), key int REFERENCES parent {} {}); {}",
        choices.maybe(30, "ON DELETE CASCADE"),
        choices.pick(&["", "", "DEFERRABLE", "INITIALLY DEFERRED"]),
        choices.maybe(25, "CREATE TRIGGER it AFTER INSERT ON t REFERENCING NEW TABLE AS new EXECUTE FUNCTION nothing()"),
    );
    let key = choices.pick(&[
        "(n + 2) / 3",
        "(n + 2) / 3",
        "1000 - n / 4",
        "n * 7 % 1000 + 1",
        "NULL::int",
    ]);
    let role = choices.maybe(10, "SET LOCAL session_replication_role = replica;");
    let loader = [
        Step::Run(0, format!("{role} {}", load(choices, key, "generate_series(1, 3000)"))),
        Step::Resume(0),
        Step::Run(0, "COMMIT".into()),
    ];
    let mut other = VecDeque::new();
    for _ in 0..choices.0.u8(1..4) {
        let id = choices.0.u32(1..=1000);
        let sql = choices.pick(&[
            "SELECT FROM parent WHERE id = $ FOR UPDATE",
            "SELECT FROM parent WHERE id = $ FOR UPDATE",
            "SELECT FROM parent WHERE id = $ FOR UPDATE NOWAIT",
            "SELECT count(*) FROM (SELECT FROM parent FOR UPDATE SKIP LOCKED) AS free",
            "UPDATE parent SET note = '' WHERE id = $",
            "DELETE FROM parent WHERE id = $",
            "REINDEX TABLE parent",
            "LOCK parent IN EXCLUSIVE MODE",
        ]);
        other.push_back(Step::Run(1, sql.replace('$', &id.to_string())));
    }
    other.push_back(Step::Run(1, choices.pick(&["COMMIT", "COMMIT", "ROLLBACK"]).into()));
    Case {
        tables,
        pauses: [choices.0.u32(1..=3000), 0],
        steps: interleave(choices, [loader.into(), other]),
    }
}

/// The deleter pauses among its cascades, in a trigger of the parent's.
fn beside_deletes(choices: &mut Choices) -> Case {
    let action = choices.pick(&[
        "CASCADE",
        "CASCADE",
        "SET NULL",
        "NO ACTION",
        "NO ACTION INITIALLY DEFERRED",
    ]);
    let tables = format!(
        "CREATE TABLE parent (id int PRIMARY KEY, note text); INSERT INTO parent SELECT generate_series(1, 1000);
         CREATE TABLE t (n int, key int REFERENCES parent ON DELETE {action}); {};
         INSERT INTO t SELECT n, n / 2 FROM generate_series(2, {}) AS n; ANALYZE parent, t;
         CREATE TRIGGER it AFTER DELETE ON parent FOR EACH ROW EXECUTE FUNCTION pause_row()",
        choices.maybe(70, "CREATE INDEX ON t (key)"),
        if action.starts_with("NO") { 100 } else { 1800 },
    );
    let level = choices.pick(&["READ COMMITTED", "READ COMMITTED", "REPEATABLE READ"]);
    let deleter = [
        Step::Run(0, format!("SET TRANSACTION ISOLATION LEVEL {level}; SELECT count(*) FROM t")),
        Step::Run(0, "DELETE FROM parent WHERE id > 60 AND note IS NULL".into()),
        Step::Resume(0),
        Step::Run(0, "COMMIT".into()),
    ];
    let mut other = VecDeque::new();
    for _ in 0..choices.0.u8(1..4) {
        let sql = choices.pick(&[
            "INSERT INTO t VALUES (0, $)",
            "INSERT INTO t VALUES (0, $)",
            "UPDATE t SET key = $ WHERE n = 2",
            "UPDATE t SET key = 1 WHERE n = 2 * $ + 1",
            "UPDATE t SET n = -n WHERE n = 2 * $ + 1",
            "DELETE FROM t WHERE n = 2 * $",
            "SELECT FROM t WHERE key = $ FOR SHARE",
            "UPDATE parent SET note = '' WHERE id = $",
            "SELECT count(*) FROM (SELECT FROM t FOR KEY SHARE SKIP LOCKED) AS free",
        ]);
        other.push_back(Step::Run(1, sql.replace('$', &choices.0.u32(1..=1000).to_string())));
    }
    other.push_back(Step::Run(1, choices.pick(&["COMMIT", "COMMIT", "ROLLBACK"]).into()));
    Case {
        tables,
        pauses: [choices.0.u32(61..=1000), 0],
        steps: interleave(choices, [deleter.into(), other]),
    }
}

/// Both send their keys in the order of `n`, which the index need not share.
fn beside_unique_keys(choices: &mut Choices) -> Case {
    let (kind, key) = choices.pick(&[("int", "n"), ("int", "-n"), ("text", "md5(n::text)")]);
    let mut own = [(); 2].map(|()| load(choices, key, "generate_series(1, 1500)"));
    let existing = if own[0].contains("MERGE") {
        "generate_series(300, 1500, 300)"
    } else {
        "generate_series(0, 0)"
    };
    let tables = format!(
        "CREATE TABLE t (n int CHECK (pause(n)), key {kind} PRIMARY KEY); INSERT INTO t SELECT -n, {key} FROM {existing} AS n"
    );
    let (first, step) = (100 * choices.0.u32(1..12), choices.pick(&[1, 50, 100]));
    own[1] = format!(
        "INSERT INTO t SELECT n, {key} FROM generate_series({first}, {first} + 300, {step}) AS n ON CONFLICT (key) DO {}",
        choices.pick(&["NOTHING", "UPDATE SET n = 0"])
    );
    let steps = [0, 1].map(|it| {
        [Step::Run(it, own[it].clone()), Step::Resume(it), Step::Run(it, "COMMIT".into())].into()
    });
    let pauses = [choices.0.u32(1..=1500), first + choices.pick(&[0, 100, 300, 999])];
    Case { tables, pauses, steps: interleave(choices, steps) }
}

#[derive(Debug, PartialEq)]
struct Trace {
    /// After each step, which sessions are waiting.
    waits: Vec<[bool; 2]>,
    /// For each session, the rows or the error code of each of its statements.
    results: [Vec<String>; 2],
    rows: String,
}

impl Trace {
    fn has_deadlock(&self) -> bool {
        self.results.iter().flatten().any(|result| result == "40P01")
    }
}

/// One database's sessions.
struct Side {
    control: Session,
    sessions: [Session; 2],
}

impl Side {
    fn play(&mut self, case: &Case, pauses: [u32; 2]) -> Trace {
        let Self { control, sessions } = self;
        control.run(&format!(
            "SET test.\"row\" = ''; DROP TABLE IF EXISTS t, parent; {}; SELECT pg_advisory_unlock_all(), pg_advisory_lock(0), pg_advisory_lock(1)",
            case.tables
        ));
        let pids = sessions.each_mut().map(Session::pid);
        let (mut waits, mut results) = (Vec::new(), [Vec::new(), Vec::new()]);
        std::thread::scope(|threads| {
            let (report, reports) = channel();
            let orders = [0, 1].into_iter().zip(sessions).map(|(number, session)| {
                let ((order, orders), report) = (channel::<String>(), report.clone());
                session.run(&format!(
                    "SET test.\"row\" = {}; SET test.gate = {number}; BEGIN",
                    pauses[number]
                ));
                threads.spawn(move || {
                    for sql in orders {
                        let result = session.outcome(&sql).result;
                        if result.is_err() {
                            // The server sends an error before it releases the locks.
                            session.run("");
                        }
                        report
                            .send((
                                number,
                                result.map_or_else(|it| it.code, |it| format!("{it:?}")),
                            ))
                            .unwrap();
                    }
                });
                order
            });
            let orders: Vec<_> = orders.collect();
            let (mut queued, mut is_busy) = ([VecDeque::new(), VecDeque::new()], [false; 2]);
            for step in &case.steps {
                match step {
                    Step::Run(number, sql) => queued[*number].push_back(sql.clone()),
                    Step::Resume(number) => {
                        _ = control.run(&format!("SELECT pg_advisory_unlock({number})"))
                    }
                }
                // One statement starts at a time, when every other waits for a lock that will not come.
                loop {
                    wait_until("each session is idle or waits", || {
                        for (number, result) in reports.try_iter() {
                            is_busy[number] = false;
                            results[number].push(result);
                        }
                        let blockers = pids.map(|pid| {
                            control.text(&format!("SELECT unnest(pg_blocking_pids({pid}))"))
                        });
                        let is_cycle = (0..2).all(|it| {
                            blockers[it].lines().any(|pid| pid == pids[1 - it].to_string())
                        });
                        !is_cycle && (0..2).all(|it| !is_busy[it] || !blockers[it].is_empty())
                    });
                    let Some(next) = (0..2).find(|&it| !is_busy[it] && !queued[it].is_empty())
                    else {
                        break;
                    };
                    is_busy[next] = true;
                    orders[next].send(queued[next].pop_front().unwrap()).unwrap();
                }
                waits.push(is_busy);
            }
            assert_eq!(is_busy, [false; 2]);
        });
        Trace { waits, results, rows: control.digest("t") }
    }
}

#[test]
fn generated_schedules_end_as_on_stock() {
    let cluster = Cluster::start(&[
        "deadlock_timeout = 200ms",
        "statement_timeout = 70s",
        "client_min_messages = error",
        "enable_hashjoin = off",
        "enable_mergejoin = off",
    ]);
    let mut twin = Twin::new(&cluster, Way::ALL);
    twin.run(PRELUDE);
    let [mut stock, mut ours] = [twin.stock, twin.ours].map(|mut control| {
        let database = control.text("SELECT current_database()");
        Side { control, sessions: [(); 2].map(|()| cluster.connect_to(&database)) }
    });
    let (mut differences, mut batched) = (Vec::new(), 0);
    for seed in seeds(90) {
        let choices = &mut Choices(Rng::with_seed(seed));
        let (settings, has_unique_key) = (choices.way().settings(), choices.chance(35));
        let case = match has_unique_key {
            true => beside_unique_keys(choices),
            false if choices.chance(50) => beside_deletes(choices),
            false => beside_foreign_keys(choices),
        };
        ours.sessions
            .iter_mut()
            .chain([&mut ours.control])
            .for_each(|session| _ = session.run(&settings));
        let (expected, found) = (stock.play(&case, case.pauses), ours.play(&case, case.pauses));
        let ends_as = |it: &Trace| (&it.results, &it.rows) == (&found.results, &found.rows);
        let is_stocks = match has_unique_key {
            true => ends_as(&expected) || ends_as(&stock.play(&case, [1, case.pauses[1]])),
            // Which session a deadlock ends is a matter of milliseconds.
            false => found == expected || (found.has_deadlock() && expected.has_deadlock()),
        };
        if !is_stocks {
            let key = if has_unique_key { "unique" } else { "foreign" };
            let kind = if found.has_deadlock() { "a deadlock" } else { "another wait or end" };
            differences.push(format!(
                "case {seed}: {kind} beside a {key} key\n{settings};\n{};\n{:?} {:#?}\nstock: {expected:?}\nours:  {found:?}",
                case.tables, case.pauses, case.steps
            ));
        }
        batched += ours.sessions[0].number("SELECT count(*) FROM bulkheap.last_load WHERE batched_indexes + batched_foreign_keys > 0");
    }
    assert_none(&differences);
    println!("{batched} loads with batched keys");
    assert!(batched as usize >= seeds(90).count() / 4);
}
