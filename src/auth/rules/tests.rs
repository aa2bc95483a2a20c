use proptest::prelude::*;

use super::*;
use crate::{config::List, seeded};

/// The plainest reading of a glob made of letters and stars.
fn glob_matches(glob: &str, name: &str) -> bool {
    match glob.split_once('*') {
        None => glob == name,
        Some((head, tail)) => name
            .strip_prefix(head)
            .is_some_and(|rest| (0..=rest.len()).any(|at| glob_matches(tail, &rest[at..]))),
    }
}

const GLOB: &str = r"[ab./\n]{0,2}(\*([ab./]{1,2}\*?)?)?";
const NAME: &str = r"[ab./\n]{0,4}";

fn globs() -> impl Strategy<Value = List<String>> {
    let prefixed = ("(queue:|exchange:)?", GLOB).prop_map(|(prefix, glob)| prefix + &glob);
    prop::collection::vec(prefixed, 0..3).prop_map(List)
}

fn rule() -> impl Strategy<Value = ClientRule> {
    let one = || GLOB.prop_map(|glob| List(vec![glob]));
    (
        r"(a|b|\*)",
        globs(),
        globs(),
        globs(),
        prop::option::of(one()),
        r"(a|b|\*)",
        prop::option::of(one()),
    )
        .prop_map(|(identity, configure, write, read, routing_keys, broker, vhosts)| {
            ClientRule {
                identity,
                configure,
                write,
                read,
                routing_keys,
                brokers: List(vec![broker]),
                vhosts,
                publishers: List::default(),
                subscriptions: List::default(),
                outbox: false,
            }
        })
}

proptest! {
    #![proptest_config(seeded(1024))]

    #[test]
    fn allows_exactly_what_one_whole_rule_allows(
        rules in prop::collection::vec(rule(), 0..5),
        verb in prop::sample::select(&[Verb::Configure, Verb::Write, Verb::Read][..]),
        kind in prop::sample::select(&[Kind::Queue, Kind::Exchange][..]),
        name in NAME,
        key in prop::option::of(NAME),
        vhost in NAME,
        own_vhost: bool,
    ) {
        let any = |globs: &[String], name: &str| globs.iter().any(|glob| glob_matches(glob, name));
        let qualified = format!("{}:{name}", if kind == Kind::Queue { "queue" } else { "exchange" });
        let expected = rules.iter().any(|rule| {
            let globs = [&rule.configure, &rule.write, &rule.read][verb as usize];
            glob_matches(&rule.identity, "a")
                && any(&rule.brokers, "a")
                && rule.vhosts.as_ref().map_or(own_vhost, |vhosts| any(vhosts, &vhost))
                && globs.iter().any(|glob| glob_matches(glob, if glob.contains(':') { &qualified } else { &name }))
                && key.as_ref().zip(rule.routing_keys.as_ref()).is_none_or(|(key, keys)| any(keys, key))
        });

        let grants = Rules::new(&rules).unwrap().grants(&Identity::new(vec!["a".into()]).unwrap());
        let access = Access { verb, kind, name: &name, routing_key: key.as_deref() };
        prop_assert_eq!(grants.check(Scope { broker: "a", vhost: &vhost, own_vhost }, access).is_ok(), expected);
    }
}
