//! The layout of what the demo prints.

use std::fmt::Display;
use std::io::{self, Write};

/// Numbered steps of paragraphs and indented blocks, with a blank line before each.
pub(crate) struct Page<'a> {
    out: &'a mut dyn Write,
    steps: u32,
}

impl<'a> Page<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        Self { out, steps: 0 }
    }

    pub fn step(&mut self, title: &str) -> io::Result<()> {
        self.steps += 1;
        writeln!(self.out, "\n\n{:━<100}", format!("━━ {}. {title} ", self.steps))
    }

    pub fn text(&mut self, text: impl Display) -> io::Result<()> {
        writeln!(self.out, "\n{text}")
    }

    pub fn command(&mut self, command: &str, output: &str) -> io::Result<()> {
        self.block(format!("$ {command}\n{output}").lines())
    }

    pub fn block(&mut self, lines: impl IntoIterator<Item = impl Display>) -> io::Result<()> {
        writeln!(self.out)?;
        for line in lines {
            writeln!(self.out, "    {line}")?;
        }
        Ok(())
    }
}
