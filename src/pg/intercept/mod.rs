//! Every way in which we get control from the server.
//!
//! | Module | What it replaces | For how long |
//! |---|---|---|
//! | `hooks`, `outer_hook`, `plpgsql` | The server's hooks, and PL/pgSQL's plugin | The process |
//! | `tableam` | Some of heap's callbacks, in tables `USING bulkheap` | The process |
//! | `relcache` | A table's routine or access method, in its cache entry | One step of a command |
//! | `copy_trap` | The kind of slot that `CopyFrom` gets, through `relcache` | Until its first row |
//! | `ambuild` | A B-tree's build function, in its cache entry | As long as the entry |
//! | `aminsert` | An open index's routine | A run of one ModifyTable node |
//! | `key_triggers` | The function of a foreign key's trigger | Until the triggers have fired |
//! | `modify_input` | The input of a ModifyTable node | A run of that node |
//! | `dest` | The receiver that fills a new table | A run of its query |
//! | `write_plan`, `write_node` | The top of a plan, by a copy that has our node | One query |
//! | `walreceiver` | Two functions of a subscription's connection | The worker |
//! | `mailbox` | Nothing: it adds an entry to a subscription's map of tables | The worker |
//!
//! Only `relcache` and `key_triggers` change what a cache invalidation undoes. The first renews its
//! changes by itself. The second needs the catalogs for that, so its caller does it between queries.

pub mod ambuild;
pub mod aminsert;
pub mod copy_trap;
pub mod dest;
pub mod finishing;
pub mod hooks;
pub mod key_triggers;
pub mod mailbox;
mod modify_input;
mod outer_hook;
pub mod plpgsql;
pub mod receiver;
pub mod relcache;
pub mod tableam;
pub mod values_list;
pub mod walreceiver;
pub mod write_node;
pub mod write_plan;
