use proptest::prelude::*;

use super::*;
use crate::parse::Text;

/// An empty message stands for a moment at which none has arrived.
struct Script(std::vec::IntoIter<Vec<u8>>, Option<Vec<u8>>);

impl Publisher for Script {
    fn advance(&mut self) {
        self.1 = self.0.next();
    }

    fn current(&self) -> Received<'_> {
        match self.1.as_deref() {
            None => Received::End,
            Some([]) => Received::Nothing,
            Some(bytes) => Received::Message(bytes),
        }
    }

    fn is_tcp(&self) -> bool {
        true
    }

    fn pause(&mut self, _: std::time::Duration) {}
}

/// Notes every message but a keepalive, whoever has handled it.
#[derive(Default)]
struct Log {
    messages: Vec<Vec<u8>>,
    taken: usize,
    is_open: bool,
    /// It leaves a change to the server if that starts with this byte.
    refused: u8,
}

impl Log {
    fn take(&mut self, parcel: &Parcel, most: usize) -> usize {
        for change in parcel.changes().take(most) {
            let mut message = Vec::new();
            parcel.run.write_message(change, &mut message);
            self.messages.push(message);
        }
        self.taken += most;
        self.is_open = !parcel.is_last && most == parcel.changes().count();
        most
    }

    fn handle(&mut self, bytes: &[u8]) {
        match bytes.get(25..).filter(|_| bytes[0] == b'w') {
            None | Some([b'M'] | [b'I', _, _, _, _, 0, 0, 0, 1, b'N', 0, 0]) => {}
            Some([b'R', _, _, _, _, 0, 0, 0, 1, rest @ ..]) => {
                let name = &rest[MAILBOX_TABLE.count_bytes() + 6..rest.len() - 9];
                let parcel = Parcel::of_name(name).unwrap();
                self.take(&parcel, parcel.changes().count());
            }
            Some(message) => {
                assert!(!self.is_open, "a message has overtaken the end of a run");
                self.messages.push(message.to_vec());
            }
        }
    }
}

impl Worker for Log {
    fn rows_before_batching(&self, _: Transaction) -> Option<u64> {
        Some(3)
    }

    fn is_spooling(&self) -> bool {
        self.refused % 2 == 1
    }

    fn apply(&mut self, parcel: &Parcel, transaction: Transaction) -> usize {
        assert_eq!((transaction.id, transaction.finish_lsn), (0x0707_0707, 0x0707_0707_0707_0707));
        self.take(parcel, parcel.changes().take_while(|it| it[0] != self.refused).count())
    }
}

/// Those of an odd size do not compress.
fn value(n: usize, size: usize) -> Vec<u8> {
    let byte =
        |at: usize| xxhash_rust::xxh3::xxh3_64(&((n << 32 | at) * (size % 2)).to_le_bytes()) as u8;
    (0..size).map(byte).collect()
}

/// A kind, a table, a subtransaction, a count, a size, and how often the messages pause.
type Burst = (u8, u8, u8, usize, usize, usize);

fn transaction(is_streamed: bool, bursts: &[Burst]) -> Vec<Vec<u8>> {
    let wal = |parts: &[&[u8]]| [&[b'w'; 25], &parts.concat()[..]].concat();
    let mut all = vec![wal(&[if is_streamed { b"S" } else { b"B" }, &[7; 20]])];
    for &(kind, table, subtransaction, count, size, pauses) in bursts {
        for n in 1..=count {
            let id = &[subtransaction; 4][..4 * usize::from(is_streamed)];
            all.push(wal(&[&[kind], id, &[table; 4], &n.to_le_bytes(), &value(n, size)]));
            all.extend((n % pauses == 0).then(Vec::new));
            all.extend(
                (n % (3 * pauses) == 0).then(|| [Vec::new(), vec![b'k'; 18]]).into_iter().flatten(),
            );
        }
    }
    all.push(wal(&[if is_streamed { b"E" } else { b"C" }]));
    all
}

fn run(messages: Vec<Vec<u8>>, refused: u8) -> Log {
    let (mut script, mut gatherer) = (Script(messages.into_iter(), None), Gatherer::default());
    let mut log = Log { refused, ..Log::default() };
    loop {
        match gatherer.next(&mut script, &mut log).map_or(script.current(), Received::Message) {
            Received::Message(bytes) => log.handle(bytes),
            Received::Nothing => {}
            Received::End => return log,
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded_cases())]

    #[test]
    fn every_change_is_handled_once_and_in_order(
        transactions in prop::collection::vec(
            (any::<bool>(), prop::collection::vec(
                (prop::sample::select(&b"IIUD"[..]), 1..3u8, 1..3u8, 1..400usize, 0..900usize, 1..200usize), 0..6,
            )),
            1..4,
        ),
        refused: u8,
    ) {
        let messages: Vec<_> = transactions.iter().flat_map(|it| transaction(it.0, &it.1)).collect();
        let sent = Vec::from_iter(messages.iter().filter(|it| it.first() == Some(&b'w')).map(|it| &it[25..]));
        prop_assert_eq!(run(messages.clone(), refused).messages, sent);
    }

    #[test]
    fn rows_of_a_copy_are_joined_whole(sizes in prop::collection::vec(0..70_000usize, 0..20), cut in 1..500usize) {
        let rows = Vec::from_iter(sizes.iter().map(|&size| vec![size as u8; size / cut * (size % 3)]));
        let (mut script, mut joined, mut read) = (Script(rows.clone().into_iter(), None), Vec::new(), Vec::new());
        script.advance();
        while script.current() != Received::End {
            let is_left = join_copy_data(&mut script, &mut joined);
            read.extend(if joined.is_empty() { script.1.clone().unwrap() } else { joined.clone() });
            if !is_left || joined.is_empty() {
                script.advance();
            }
        }
        prop_assert_eq!(read, rows.concat());
    }
}

#[test]
fn a_long_run_is_taken_and_a_short_or_large_one_is_not() {
    for is_streamed in [false, true] {
        let taken =
            |count, size| run(transaction(is_streamed, &[(b'I', 1, 1, count, size, 999)]), 0).taken;
        assert_eq!([taken(200, 10), taken(18, 10), taken(5, 2 << 20)], [197, 0, 0]);
    }
}

#[test]
fn a_change_is_read_only_if_it_is_whole() {
    let bytes = b"K\0\x02t\0\0\0\x011nN\0\x02b\0\0\0\x02abu";
    let mut change = Change::default();
    assert_eq!(change.read(Action::Update, bytes, 2), Some(()));
    assert_eq!(change.old, [Column::Text(Text::from(&b"1"[..])), Column::Null]);
    assert_eq!(change.new, [Column::Binary(Text::from(&b"ab"[..])), Column::Unchanged]);
    assert_eq!(change.read(Action::Insert, bytes, 2), None);
    assert_eq!(change.read(Action::Update, bytes, 3), None);
    assert!((0..bytes.len()).all(|end| change.read(Action::Update, &bytes[..end], 2).is_none()));
}
