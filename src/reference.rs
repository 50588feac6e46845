//! Keeps the tables of docs/reference/commands.md equal to the help. `UPDATE_DOCS=1` rewrites them.

use std::{env, fs};

use clap::{Arg, Command, CommandFactory};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference/commands.md");
const MARKER: &str = "<!-- The rest is generated from the help: UPDATE_DOCS=1 make quick -->\n";
const TABLE_HEAD: &str = "| Option | Default | Meaning |\n|---|---|---|\n";

#[test]
fn the_command_page_is_current() {
    let page = fs::read_to_string(PAGE).unwrap();
    let (introduction, tables) = page.split_once(MARKER).expect("the page has its marker");
    let wanted = generate();
    if env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(PAGE, [introduction, MARKER, &wanted].concat()).unwrap();
    }
    let first = tables
        .lines()
        .zip(wanted.lines())
        .find(|(found, wanted)| found != wanted);
    assert!(
        tables == wanted,
        "docs/reference/commands.md is stale; run `UPDATE_DOCS=1 make quick`\n{first:#?}"
    );
}

/// An option that several commands describe in the same words stands once, at the end.
fn generate() -> String {
    let mut cli = crate::Cli::command().disable_help_subcommand(true);
    cli.build();
    let commands = leaves(&cli);
    let rows: Vec<_> = commands
        .iter()
        .flat_map(|command| options(command).map(row))
        .collect();
    let is_shared = |row: &String| rows.iter().filter(|other| *other == row).count() > 1;

    let sections: String = commands
        .iter()
        .map(|command| section(command, |arg| is_shared(&row(arg))))
        .collect();
    let mut shared: Vec<_> = rows
        .iter()
        .filter(|row| is_shared(row))
        .map(String::as_str)
        .collect();
    shared.sort_by_key(|row| (row.split_once("--").map(|(_, name)| name), *row));
    shared.dedup();
    format!("{sections}\n## Shared options\n\n{TABLE_HEAD}{}", shared.concat())
}

fn leaves(command: &Command) -> Vec<&Command> {
    if command.has_subcommands() {
        let shown = command.get_subcommands().filter(|command| !command.is_hide_set());
        shown.flat_map(leaves).collect()
    } else {
        vec![command]
    }
}

fn options(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|arg| arg.get_id() != "help")
}

fn section(command: &Command, is_shared: impl Fn(&Arg) -> bool) -> String {
    let usage = command.clone().render_usage().to_string().replace("Usage: ", "");
    let name = command
        .get_bin_name()
        .unwrap_or_default()
        .trim_start_matches("fairlead ");
    let mut text = format!(
        "\n## `{name}`\n\n{}.\n\n```text\n{usage}\n```\n",
        command.get_about().expect("a command has help")
    );

    let (shared, own): (Vec<_>, Vec<_>) = options(command).partition(|arg| is_shared(arg));
    if !own.is_empty() {
        text += &format!("\n{TABLE_HEAD}{}", own.into_iter().map(row).collect::<String>());
    }
    if !shared.is_empty() {
        let names: Vec<_> = shared
            .iter()
            .map(|arg| format!("`--{}`", arg.get_long().expect("an option has a long name")))
            .collect();
        text += &format!("\n[Shared options](#shared-options): {}.\n", names.join(", "));
    }
    text
}

fn row(arg: &Arg) -> String {
    let short = arg
        .get_short()
        .map(|letter| format!("-{letter}, "))
        .unwrap_or_default();
    let help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    // A default that clap does not know is written at the end of the help.
    let (meaning, described) = help.split_once("[default: ").unwrap_or((&help, ""));
    let mut defaults: Vec<_> = described
        .strip_suffix(']')
        .map(str::to_owned)
        .into_iter()
        .collect();
    let mut sentences: Vec<_> = meaning.trim().lines().map(str::to_owned).collect();

    defaults.extend(arg.get_env().map(|variable| format!("`${}`", variable.display())));
    if arg.get_action().takes_values() {
        defaults.extend(
            arg.get_default_values()
                .iter()
                .map(|value| format!("`{}`", value.display())),
        );
        sentences.extend(choices(arg));
    }
    format!(
        "| `{short}{arg}` | {} | {} |\n",
        defaults.join(", "),
        sentences.join("<br>")
    )
}

fn choices(arg: &Arg) -> Vec<String> {
    let values = arg.get_possible_values();
    let described = values
        .iter()
        .filter_map(|value| Some(format!("`{}`: {}", value.get_name(), value.get_help()?)));
    let bare = values.iter().filter(|value| value.get_help().is_none());
    let bare: Vec<_> = bare.map(|value| format!("`{}`", value.get_name())).collect();
    described
        .chain((!bare.is_empty()).then(|| bare.join(", ")))
        .collect()
}
