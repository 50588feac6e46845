//! With `--cfg fuzzing`, this is the fuzz target. Otherwise, it writes the first inputs to a directory.

#![cfg_attr(fuzzing, no_main)]
#![allow(unexpected_cfgs, reason = "`make fuzz` sets `fuzzing`")]

#[cfg(not(fuzzing))]
mod seeds;
mod target;

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|input: &[u8]| -> libfuzzer_sys::Corpus {
    target::run(input);
    // Floods are slow, and would take nearly all of the time if they were kept and mutated.
    match input {
        [target::FLOOD, ..] => libfuzzer_sys::Corpus::Reject,
        _ => libfuzzer_sys::Corpus::Keep,
    }
});

#[cfg(not(fuzzing))]
fn main() -> std::io::Result<()> {
    let directory = std::env::args_os().nth(1).map(std::path::PathBuf::from);
    let directory = directory.ok_or(std::io::Error::other("name the directory of the corpus"))?;
    std::fs::create_dir_all(&directory)?;
    for (n, seed) in seeds::all().iter().enumerate() {
        assert!(target::run(seed) > 0, "seed {n} teaches nothing");
        std::fs::write(directory.join(format!("seed-{n}")), seed)?;
    }
    Ok(())
}
