//! A publisher with two subscribers, of which one is stock.

use harness::{Cluster, Session, wait_until};

use crate::fixtures::*;

pub struct Server {
    pub session: Session,
    pub cluster: Cluster,
}

pub struct Subscribers {
    pub publisher: Server,
    pub stock: Server,
    pub ours: Server,
    /// The last row of the history that has been looked at.
    seen: i64,
}

impl Server {
    fn new(cluster: Cluster) -> Self {
        let mut session = cluster.connect();
        session.run(&format!("{NOISE}; CREATE TABLE marks (n int)"));
        Self { session, cluster }
    }

    pub fn crash_and_recover(&mut self) {
        self.cluster.crash_and_recover();
        self.session = self.cluster.connect();
    }

    /// What its workers have said of their changes, without what differs between any two servers.
    fn messages(&self) -> Vec<String> {
        let log = self.cluster.log();
        let lines = log.lines().filter_map(|line| Some(line.split_once("] ")?.1));
        let is_of_change = |line: &&str| {
            ["ERROR", "DETAIL", "CONTEXT", "LOG:  conflict", "WARNING"]
                .iter()
                .any(|it| line.starts_with(it))
                && !line.contains("Streaming transactions")
        };
        let cut =
            |line: &str| match (line.split_once("origin \"pg_"), line.split_once("in transaction"))
            {
                (Some((start, rest)), _) if line.starts_with("CONTEXT") => {
                    format!("{start}{}", rest.trim_start_matches(char::is_numeric))
                }
                (_, Some((start, _))) => start.split("origin").next().unwrap().to_owned(),
                _ => line.to_owned(),
            };
        lines.filter(is_of_change).map(cut).collect()
    }
}

impl Subscribers {
    /// The publisher streams any transaction of more than some thousand rows, if a subscriber asks.
    pub fn start(settings: &[&str]) -> Self {
        let mut this = Self {
            publisher: Server::new(Cluster::start(&[
                LOGICAL,
                "logical_decoding_work_mem = 512kB",
                "max_replication_slots = 30",
            ])),
            stock: Server::new(Cluster::start(settings)),
            ours: Server::new(Cluster::preloaded(&[&[ALL], settings].concat())),
            seen: 0,
        };
        this.ours.session.run("CREATE EXTENSION bulkheap");
        this
    }

    pub fn version(&mut self) -> i64 {
        self.publisher.session.major_version()
    }

    /// The values of `streaming` under which large transactions are batched.
    pub fn ways(&mut self) -> &'static [&'static str] {
        if self.version() < 16 { &["off"] } else { &["off", "on", "parallel"] }
    }

    #[track_caller]
    pub fn publish(&mut self, sql: &str) {
        self.publisher.session.run(sql);
    }

    #[track_caller]
    pub fn on_subscribers(&mut self, sql: &str) {
        self.stock.session.run(sql);
        self.ours.session.run(sql);
    }

    #[track_caller]
    pub fn everywhere(&mut self, sql: &str) {
        self.publish(sql);
        self.on_subscribers(sql);
    }

    /// To the publication `p`, in place of any earlier subscription. It does not wait for the tables.
    pub fn begin_subscription(&mut self, options: &str) {
        self.unsubscribe();
        self.publish("DROP PUBLICATION IF EXISTS marks; CREATE PUBLICATION marks FOR TABLE marks");
        self.everywhere("TRUNCATE marks");
        let connection = self.publisher.cluster.connection_string("postgres");
        for (server, slot) in [(&mut self.stock, "stock"), (&mut self.ours, "ours")] {
            server.session.run(&format!(
                "CREATE SUBSCRIPTION s CONNECTION '{connection}' PUBLICATION p, marks WITH (slot_name = {slot}, {options})"
            ));
        }
    }

    pub fn subscribe(&mut self, options: &str) {
        self.begin_subscription(options);
        for server in [&mut self.stock, &mut self.ours] {
            server.session.wait_for("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");
            server.session.wait_for("SELECT to_jsonb(s) ->> 'subtwophasestate' IS DISTINCT FROM 'p' FROM pg_subscription AS s");
        }
        self.catch_up();
    }

    pub fn unsubscribe(&mut self) {
        self.on_subscribers("DROP SUBSCRIPTION IF EXISTS s");
    }

    /// Waits for a mark, which arrives after all that was committed before it.
    #[track_caller]
    pub fn catch_up(&mut self) {
        let mark = self
            .publisher
            .session
            .number("INSERT INTO marks SELECT count(*) FROM marks RETURNING n");
        for server in [&mut self.stock, &mut self.ours] {
            server.session.wait_for(&format!("EXISTS (SELECT FROM marks WHERE n = {mark})"));
        }
    }

    /// Catches up, and compares the rows of these tables.
    #[track_caller]
    pub fn assert_same(&mut self, tables: &[&str]) {
        self.catch_up();
        for table in tables {
            assert_eq!(
                self.ours.session.digest(table),
                self.stock.session.digest(table),
                "{table}"
            );
            self.ours.session.check_integrity(table);
        }
    }

    /// The changes that we have applied ourselves since the last call, and the reasons for the others.
    pub fn batched(&mut self) -> (i64, String) {
        let row = self.ours.session.text(&format!(
            "SELECT coalesce(max(id), {0}), coalesce(sum(parsed_rows), 0), string_agg(DISTINCT reason, ' ') FROM bulkheap.history
             WHERE id > {0} AND table_name <> 'marks' AND command IN ('COPY', 'LOGICAL APPLY')",
            self.seen
        ));
        let [last, rows, reasons] = Vec::from_iter(row.split('|'))[..] else { panic!("{row}") };
        self.seen = last.parse().unwrap();
        (rows.parse().unwrap(), reasons.to_owned())
    }

    /// Has the publisher run `sql`, compares the tables, and checks that at least so many changes were batched.
    #[track_caller]
    pub fn assert_batched(&mut self, sql: &str, tables: &[&str], least: i64) {
        self.batched();
        self.publish(sql);
        self.assert_same(tables);
        let batched = self.batched();
        assert!(batched.0 >= least, "{sql}: {batched:?}");
    }

    /// The same for changes that are left to the server for this reason.
    #[track_caller]
    pub fn assert_unbatched(&mut self, sql: &str, tables: &[&str], reason: &str) {
        self.batched();
        self.publish(sql);
        self.assert_same(tables);
        let (rows, reasons) = self.batched();
        assert!(rows == 0 && reasons.contains(reason), "{sql}: {rows}, {reasons}");
    }

    /// Waits until each has logged `text`, and compares their messages up to the context of that.
    #[track_caller]
    pub fn assert_same_messages(&mut self, text: &str) -> Vec<String> {
        let [stock, ours] = [&self.stock, &self.ours].map(|server| {
            wait_until(text, || server.cluster.log().contains(text));
            let all = server.messages();
            let first = all.iter().position(|it| it.contains(text)).unwrap();
            let rest = all[first + 1..]
                .iter()
                .take_while(|it| it.starts_with("DETAIL") || it.starts_with("CONTEXT"));
            Vec::from_iter(all[first..=first].iter().chain(rest).cloned())
        });
        assert_eq!(ours, stock);
        ours
    }
}
