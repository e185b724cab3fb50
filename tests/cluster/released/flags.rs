//! The command line.

use nodeweir_lab::*;

use super::lines;

/// What the help says of `flag`, up to the next flag.
fn entry(help: &str, flag: &str) -> String {
    let is_head = |line: &&str| line.trim_start().starts_with('-');
    let names_it = |line: &&str| {
        is_head(line) && line.split([' ', '[', ',']).filter(|it| !it.is_empty()).take(2).any(|it| it == flag)
    };
    let mut rest = help.lines().skip_while(|line| !names_it(line));
    rest.next().into_iter().chain(rest.take_while(|line| !is_head(line))).collect()
}

#[test]
fn every_flag_is_accepted_and_keeps_its_default() {
    let lab = Lab::enter();
    // Arguments are read from the left, so `--help` is reached only if those before it are good.
    let help = |command: &str, argument: &str| {
        lab.router.enter(|| output(std::process::Command::new(binary("nodeweir")).args([command, argument, "--help"])))
    };
    assert!(help("agent", "--no-such-flag").is_err() && help("agent", "--underlay=no-such-value").is_err());

    for line in lines(include_str!("flags.txt")) {
        let mut words = line.split_whitespace();
        let commands = words.next().unwrap();
        let argument = words.next().unwrap();
        let default = words.next();
        for command in commands.split(',') {
            let text = help(command, argument).unwrap_or_else(|error| panic!("{command} {argument}: {error}"));
            if let Some(default) = default {
                let entry = entry(&text, argument.split('=').next().unwrap());
                let shown = entry.split_once("[default: ").and_then(|(_, rest)| rest.split([']', ',']).next());
                assert_eq!(shown, Some(default), "{command} {argument}");
            }
        }
    }
}
