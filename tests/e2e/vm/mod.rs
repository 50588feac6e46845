//! The agent on Debian's own kernel, under QEMU, without the modules that x86-64 Azure Linux 3 lacks.
//!
//! The guest runs this same binary. The tests in `guest` are ignored anywhere else.

mod guest;

use fairlead_testkit::{require, vm};

use crate::linux::fixture::FAIRLEAD;

#[test]
fn the_guests_tests_pass_on_debians_kernel() {
    println!("{}", require!(vm::run_ignored_tests(FAIRLEAD, "vm::guest::")));
}
