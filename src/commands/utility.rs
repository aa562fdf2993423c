//! The innermost command that fills a new heap, which the executor cannot tell from its query.

use crate::backend::{self, Hold};
use crate::pg::UtilityStmt;
use crate::stats::{self, Command};

/// `None` for a command of another kind.
struct Running(Option<Command>);

pub fn around(statement: UtilityStmt<'_>, run: &mut dyn FnMut()) {
    let command = statement
        .into_kind()
        .map(Command::from)
        .or(statement.alters_table().then_some(Command::Rewrite));
    let _running =
        (command.is_some() || backend::has::<Running>()).then(|| Hold::new(Running(command)));
    match command {
        Some(command) => stats::around_command(command, run),
        None => run(),
    }
}

pub fn running() -> Option<Command> {
    backend::find::<Running>()?.0
}
