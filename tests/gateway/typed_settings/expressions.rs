//! The names in a `routing_key_expression`.

use rabbitgate::pb::*;

use super::{check, unstarted};
use crate::{publishers::through, support::*};

fn publisher(name: &str, expression: &str) -> String {
    format!("[publishers.{name}]\nexchange = 'events'\nrouting_key_expression = \"{expression}\"\n")
}

#[tokio::test]
async fn the_check_names_a_word_that_means_nothing() {
    for (expression, word) in [
        ("strng(body.id)", "`strng`"),
        ("bdy.kind", "`bdy`"),
        ("body.kind.lowerAsci()", "`lowerAsci`"),
        ("body.urgent ? 'fast' : slow", "`slow`"),
        ("body.tags.map(tag, tg)[0]", "`tg`"),
    ] {
        let checked = check(&unstarted(&publisher("events", expression)), &[]).await;

        checked.assert_refused(&["events", "routing_key_expression", word]);
    }
}

#[tokio::test]
async fn the_string_functions_and_macros_work() {
    let cases = [
        ("lower", "body.kind.lowerAscii()", "paid"),
        ("upper", "body.kind.upperAscii()", "PAID"),
        ("split", "body.path.split('/')[1]", "north"),
        ("replace", "body.path.replace('/', '.')", "eu.north.7"),
        ("join", "body.tags.join('.')", "a.b"),
        ("trim", "body.padded.trim()", "x"),
        ("substring", "body.path.substring(0, body.path.indexOf('/'))", "eu"),
        ("convert", "'order.' + string(body.id)", "order.7"),
        ("map", "body.tags.map(tag, tag + tag)[1]", "bb"),
        ("has", "has(body.absent) ? 'some' : 'none'", "none"),
    ];
    let order =
        r#"{"id": 7, "kind": "Paid", "path": "eu/north/7", "tags": ["a", "b"], "padded": " x "}"#;
    let settings = cases.map(|(name, expression, _)| publisher(name, expression)).concat();
    let t = Fixture::with(&settings).await;
    t.amqp.declare_exchange("events", "fanout").await;
    t.amqp.declare("seen", QueueType::Classic).await;
    t.amqp.bind("events", "", "seen").await;

    for (name, expression, key) in cases {
        t.client.publish(through(name, order)).await.expect(expression);

        assert_eq!(t.amqp.get("seen").await.routing_key.as_str(), key, "{expression}");
    }
}
