//! Running as the plugin `kubectl fairlead`. kubectl finds a plugin and its completer by their file names.

use std::ffi::OsString;
use std::path::Path;

use clap::Command;

const PLUGIN: &str = "kubectl-fairlead";
const COMPLETER: &str = "kubectl_complete-fairlead";
/// kubectl's users may write these before the subcommand.
const GLOBAL_OPTIONS: [&str; 4] = ["--context", "--kubeconfig", "--namespace", "-n"];
/// A completer's last line tells the shell whether to offer file names.
const WITH_FILES: &str = ":0\n";
const WITHOUT_FILES: &str = ":4\n";

pub fn is_plugin(arguments: &[OsString]) -> bool {
    is_called(PLUGIN, arguments)
}

pub fn is_completer(arguments: &[OsString]) -> bool {
    is_called(COMPLETER, arguments)
}

fn is_called(name: &str, arguments: &[OsString]) -> bool {
    let program = arguments.first().and_then(|path| Path::new(path).file_stem());
    program.is_some_and(|program| program == name)
}

/// Makes the usage lines and the examples say `kubectl fairlead`.
pub fn rename(command: Command) -> Command {
    command
        .bin_name("kubectl fairlead")
        .mut_subcommands(|subcommand| {
            let Some(examples) = subcommand.get_after_help().map(ToString::to_string) else {
                return subcommand;
            };
            let call = format!("fairlead {}", subcommand.get_name());
            subcommand.after_help(examples.replace(&call, &format!("kubectl {call}")))
        })
}

/// Moves the subcommand ahead of any of kubectl's global options. The first argument is the program.
pub fn put_subcommand_first(arguments: &mut [OsString]) {
    let mut position = 1;
    while let Some(word) = arguments.get(position).and_then(|word| word.to_str()) {
        if GLOBAL_OPTIONS.contains(&word) {
            position += 2;
        } else if GLOBAL_OPTIONS.iter().any(|option| word.starts_with(option)) {
            position += 1;
        } else {
            return arguments[1..=position].rotate_right(1);
        }
    }
}

/// Returns the candidates for the last argument, in the format of kubectl's completion library, Cobra.
pub fn complete(mut root: Command, arguments: &[OsString]) -> String {
    root.build();
    let words: Vec<_> = arguments
        .iter()
        .skip(1)
        .map(|word| word.to_string_lossy())
        .collect();
    let (partial, earlier) = words
        .split_last()
        .map_or(("", &[][..]), |(last, rest)| (last, rest));
    let command = earlier.iter().fold(&root, |command, word| {
        command.find_subcommand(&**word).unwrap_or(command)
    });
    let options = || command.get_arguments().filter(|arg| !arg.is_hide_set());
    let awaiting_value = earlier.last().and_then(|word| {
        options().find(|arg| {
            let is_named = arg.get_long().is_some_and(|long| *word == format!("--{long}"))
                || arg.get_short().is_some_and(|short| *word == format!("-{short}"));
            is_named && arg.get_action().takes_values() && !arg.is_require_equals_set()
        })
    });
    let candidates: Vec<String> = if let Some(option) = awaiting_value {
        let values = option.get_possible_values();
        values.iter().map(|value| value.get_name().into()).collect()
    } else if partial.starts_with('-') {
        options()
            .filter_map(|arg| Some(format!("--{}", arg.get_long()?)))
            .collect()
    } else {
        let shown = command.get_subcommands().filter(|command| !command.is_hide_set());
        shown.map(|command| command.get_name().into()).collect()
    };
    let directive = if candidates.is_empty() {
        WITH_FILES
    } else {
        WITHOUT_FILES
    };
    let matching = candidates.into_iter().filter(|word| word.starts_with(partial));
    matching
        .map(|word| word + "\n")
        .chain([directive.into()])
        .collect()
}
