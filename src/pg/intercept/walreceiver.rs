//! Standing between a subscription's worker and its connection to the publisher.
//!
//! The worker calls that connection through a table of functions, of which it gets a copy with two of ours.

use std::ffi::{c_char, c_int};
use std::mem::ManuallyDrop;
use std::net::TcpStream;
use std::os::fd::FromRawFd;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::time::Duration;

use pgrx::pg_sys::{self, Oid, pgsocket};

use crate::pg::UtilityCall;
use crate::pg::intercept::hooks::around_server;
use crate::pg::sys::raw::{self, WalReceiverConn, called_by_server, guarded};
use crate::replication::{Publisher, Received};

/// What the extension does with a worker's connection.
pub trait Receiver {
    /// Runs `give` with the server's next message, or with `None` for what the publisher has found last. The
    /// bytes stay as they are until the next call.
    fn receive(publisher: &mut Connection, give: impl FnOnce(Option<&[u8]>));
    /// The publisher has begun to send a table's rows, and the worker is about to copy them in.
    fn copy_started(call: UtilityCall);
    /// Before each command for the publisher.
    fn before_command();
}

/// The worker's only one.
#[derive(Clone, Copy)]
pub struct Connection {
    connection: *mut WalReceiverConn,
    /// What it has returned last.
    length: c_int,
    bytes: *mut c_char,
    socket: pgsocket,
}

thread_local! {
    static LATEST: std::cell::Cell<Connection> =
        const { std::cell::Cell::new(Connection { connection: null_mut(), length: 0, bytes: null_mut(), socket: -1 }) };
}

static THEIRS: OnceLock<raw::WalReceiverFunctionsType> = OnceLock::new();

fn theirs() -> &'static raw::WalReceiverFunctionsType {
    THEIRS.get().expect("set when ours are installed")
}

impl Publisher for Connection {
    #[inline]
    fn advance(&mut self) {
        let Self { connection, bytes, socket, .. } = self;
        // SAFETY: it is the worker's connection. No borrow of the last message is left.
        self.length = unsafe {
            guarded(|| theirs().walrcv_receive.unwrap_unchecked()(*connection, bytes, socket))
        };
    }

    #[inline]
    fn current(&self) -> Received<'_> {
        match self.length {
            // SAFETY: the connection keeps a message until it is asked for the next.
            length @ 1.. => Received::Message(unsafe {
                std::slice::from_raw_parts(self.bytes.cast(), length as usize)
            }),
            0 => Received::Nothing,
            _ => Received::End,
        }
    }

    fn is_tcp(&self) -> bool {
        // SAFETY: the connection names its socket on finding nothing, and keeps that open.
        let socket = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(self.socket) });
        socket.nodelay().is_ok()
    }

    fn pause(&mut self, length: Duration) {
        // SAFETY: it only sleeps, and a signal ends that.
        unsafe { pg_sys::pg_usleep(length.as_micros() as _) };
        pgrx::check_for_interrupts!();
    }
}

/// Does nothing in a process that has no connection, or that has ours already.
pub fn install<R: Receiver>() {
    // SAFETY: a backend has one thread. The table is the connection library's, or another extension's copy.
    unsafe {
        if let Some(&functions) = raw::WalReceiverFunctions.as_ref()
            && THEIRS.set(functions).is_ok()
        {
            let ours = raw::WalReceiverFunctionsType {
                walrcv_receive: Some(receive::<R>),
                walrcv_exec: Some(execute::<R>),
                ..functions
            };
            raw::WalReceiverFunctions = Box::into_raw(Box::new(ours));
        }
    }
}

unsafe extern "C-unwind" fn receive<R: Receiver>(
    connection: *mut WalReceiverConn,
    bytes: *mut *mut c_char,
    socket: *mut pgsocket,
) -> c_int {
    // SAFETY: the server has called us, with places for the results. It only reads a message.
    unsafe {
        around_server(|| {
            let (mut publisher, mut own) = (Connection { connection, ..LATEST.get() }, None);
            R::receive(&mut publisher, |message| {
                own = message.map(|it| (it.as_ptr() as _, it.len() as c_int))
            });
            LATEST.set(publisher);
            let length;
            ((*bytes, length), *socket) =
                (own.unwrap_or((publisher.bytes, publisher.length)), publisher.socket);
            length
        })
    }
}

unsafe extern "C-unwind" fn execute<R: Receiver>(
    connection: *mut WalReceiverConn,
    command: *const c_char,
    count: c_int,
    types: *const Oid,
) -> *mut raw::WalRcvExecResult {
    // SAFETY: the server has called us, and we pass its arguments on. It copies in the memory context that
    // it has now, and asks for no command tag.
    unsafe {
        called_by_server(R::before_command);
        let result = theirs().walrcv_exec.unwrap_unchecked()(connection, command, count, types);
        if (*result).status == raw::WalRcvExecStatus::WALRCV_OK_COPY_OUT {
            called_by_server(|| R::copy_started(UtilityCall::new(&result, false, null_mut())));
        }
        result
    }
}
