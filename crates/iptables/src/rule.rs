//! Parses rules as `iptables -S` prints them.

/// One rule of a chain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// The text after `-A CHAIN`, as printed. The same text deletes the rule.
    pub spec: String,
    /// The match arguments, without comments. The list is empty for a rule that matches every packet.
    pub conditions: Vec<String>,
    pub target: Option<Target>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub name: String,
    /// The rule uses `-g`, so packets do not return to the calling chain.
    pub goto: bool,
    pub has_options: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Table {
    pub user_chains: Vec<String>,
    /// Each rule is paired with the name of its chain.
    pub rules: Vec<(String, Rule)>,
}

impl Rule {
    pub fn parse(spec: &str) -> Self {
        let mut words = split_unquoted(spec, ' ')
            .into_iter()
            .filter(|word| !word.is_empty())
            .peekable();
        let mut conditions = Vec::new();
        let mut target = None;
        while let Some(word) = words.next() {
            match word {
                "-m" if words.next_if_eq(&"comment").is_some() => {}
                // The comment `-j` is printed without quotes.
                "--comment" => drop(words.next()),
                "-j" | "-g" => {
                    let name = words.next();
                    let goto = word == "-g";
                    let has_options = words.peek().is_some();
                    target = name.map(|name| Target {
                        name: name.into(),
                        goto,
                        has_options,
                    });
                    break;
                }
                _ => conditions.push(word.into()),
            }
        }
        Self {
            spec: spec.into(),
            conditions,
            target,
        }
    }

    pub fn leads_to(&self, chain: &str) -> bool {
        self.target.as_ref().is_some_and(|target| target.name == chain)
    }

    /// Whether `iptables-restore` can delete this rule by its text, which must be one line of valid UTF-8.
    pub fn can_be_deleted(&self) -> bool {
        !self.spec.contains(['\n', char::REPLACEMENT_CHARACTER])
    }
}

/// Reads the output of `iptables -S CHAIN`. The error is the part that does not belong there.
pub(crate) fn parse_listing<'a>(chain: &str, listing: &'a str) -> Result<Vec<Rule>, &'a str> {
    let mut lines = lines_of(listing)?;
    let about_chain = |line: &'a str, verb: &str| {
        let rest = line.strip_prefix(verb)?.strip_prefix(chain)?;
        if rest.is_empty() {
            Some(rest)
        } else {
            rest.strip_prefix(' ')
        }
    };
    // Even an empty chain is declared, so no output at all is a failed read.
    let declaration = lines.next().unwrap_or_default();
    about_chain(declaration, "-P ")
        .or(about_chain(declaration, "-N "))
        .ok_or(declaration)?;
    lines
        .map(|line| about_chain(line, "-A ").map(Rule::parse).ok_or(line))
        .collect()
}

/// Reads the output of `iptables -S`, with errors as for one chain.
pub fn parse_table(listing: &str) -> Result<Table, &str> {
    let mut table = Table::default();
    let mut lines = lines_of(listing)?.peekable();
    // Every table has built-in chains, so no output at all is a failed read.
    lines.peek().ok_or(listing)?;
    for line in lines {
        match line.split_once(' ').ok_or(line)? {
            ("-P", _) => {}
            ("-N", chain) => table.user_chains.push(chain.into()),
            ("-A", rest) => {
                let (chain, spec) = rest.split_once(' ').unwrap_or((rest, ""));
                table.rules.push((chain.into(), Rule::parse(spec)));
            }
            _ => return Err(line),
        }
    }
    Ok(table)
}

fn lines_of(listing: &str) -> Result<impl Iterator<Item = &str>, &str> {
    let mut lines = split_unquoted(listing, '\n');
    // Output cut short, or a quote left open, could hide rules from us.
    if let Some(unfinished) = lines.pop().filter(|rest| !rest.is_empty()) {
        return Err(unfinished);
    }
    Ok(lines
        .into_iter()
        .filter(|line| !line.is_empty() && !line.starts_with('#')))
}

/// Splits outside double quotes, inside which a comment may hold spaces and even line breaks.
fn split_unquoted(text: &str, separator: char) -> Vec<&str> {
    let mut quoted = false;
    let mut escaped = false;
    text.split(|character| {
        match character {
            _ if escaped => escaped = false,
            '\\' if quoted => escaped = true,
            '"' => quoted = !quoted,
            _ => return !quoted && character == separator,
        }
        false
    })
    .collect()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::sample::select;

    use super::*;

    const PIECES: [&str; 12] = [
        "\n-A C",
        "\n-A C ",
        "\n",
        " ",
        "\"",
        "\\",
        "-j ",
        "-g",
        "-m comment ",
        "--comment ",
        "é",
        "#",
    ];

    proptest::proptest! {
        #![proptest_config(fairlead_testkit::arbitrary::seeded(3000))]

        #[test]
        fn any_listing_is_refused_or_read_alike_as_chain_and_as_table(pieces in vec(select(&PIECES[..]), 0..12)) {
            let listing = format!("-N C\n-A C {}\n", pieces.concat());
            let table = parse_table(&listing);
            match parse_listing("C", &listing) {
                Ok(rules) => assert_eq!(rules, Vec::from_iter(table.unwrap().rules.into_iter().map(|(_, rule)| rule))),
                Err(part) => assert!(listing.contains(part)),
            }
        }
    }

    #[test]
    fn a_comment_is_neither_a_condition_nor_a_target() {
        for comment in [
            "plain",
            "-j",
            r#""""#,
            r#""not -j SWIFT""#,
            r#""a \" -j SWIFT \\""#,
        ] {
            let rule = Rule::parse(&format!("-m comment --comment {comment} -j OTHER"));
            assert!(rule.leads_to("OTHER") && rule.conditions.is_empty(), "{rule:?}");
        }
    }

    #[test]
    fn keeps_conditions_and_tells_goto_from_jump() {
        let rule = Rule::parse("! -o eth0 -m comment --comment x -m mark --mark 0x1 -g SWIFT");
        assert_eq!(
            rule.conditions,
            ["!", "-o", "eth0", "-m", "mark", "--mark", "0x1"]
        );
        assert_eq!(
            rule.target,
            Some(Target {
                name: "SWIFT".into(),
                goto: true,
                has_options: false
            })
        );
    }

    #[test]
    fn counts_rules_as_the_kernel_does() {
        let listing = "# Warning: legacy tables present\n-P POSTROUTING ACCEPT\n-A POSTROUTING\n\
                       -A POSTROUTING -m comment --comment \"one\n-A POSTROUTING -j SWIFT\" -j OTHER\n";
        let rules = parse_listing("POSTROUTING", listing).unwrap();
        assert_eq!(rules.len(), 2);
        assert_eq!(rules[0].target, None);
        assert!(rules[1].leads_to("OTHER") && !rules[1].can_be_deleted());
    }

    #[test]
    fn a_table_that_iptables_will_not_print_is_not_empty() {
        let refusal = "# Table `filter' is incompatible, use 'nft' tool.\n";
        assert_eq!(parse_table(refusal), Err(refusal));
        assert_eq!(parse_table("-P INPUT ACCEPT\nsegfault\n"), Err("segfault"));
        assert_eq!(parse_table("-P INPUT ACCEPT\n"), Ok(Table::default()));
    }

    #[test]
    fn only_a_declared_chain_is_empty() {
        assert_eq!(parse_listing("SWIFT", "-N SWIFT\n"), Ok(vec![]));
        assert_eq!(parse_listing("SWIFT", ""), Err(""));
        assert_eq!(
            parse_listing("SWIFT", "-N SWIFT-POSTROUTING\n"),
            Err("-N SWIFT-POSTROUTING")
        );
        assert_eq!(parse_listing("SWIFT", "-N SWIFT\nsegfault\n"), Err("segfault"));
        assert_eq!(
            parse_listing("SWIFT", "-N SWIFT\n-A SWIFT -j RET"),
            Err("-A SWIFT -j RET")
        );
    }
}
