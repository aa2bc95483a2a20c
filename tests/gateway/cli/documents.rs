//! Indented JSON where JSON Lines is wanted. Some of its lines are JSON by themselves.

use super::with_jobs;

const ORDER: &str = "{\n  \"states\": [\n    \"paid\"\n  ]\n}\n";

#[tokio::test]
async fn an_indented_document_publishes_nothing_and_the_cause_is_named() {
    let (t, shell) = with_jobs().await;
    let from_windows = format!("\u{feff}\r\n{}", ORDER.replace('\n', "\r\n").replace("  ", "\t"));

    for document in [ORDER, from_windows.as_str(), "[\n\"paid\"\n]", "[\"new\",\n \"paid\"\n]"] {
        shell.write("order.json", document);
        for options in ["--jsonl", "--jsonl --batch 1", "--records"] {
            let script = format!("rabbitgate publish -q jobs {options} -f order.json");
            let outcome = shell.run(&script).await;
            outcome.exits(65, "order.json is a JSON document that spans").exits(65, "jq -c");
        }
    }

    assert_eq!(t.amqp.ready("jobs").await, 0);
}

#[tokio::test]
async fn a_piped_document_is_given_back_whole() {
    let (_t, shell) = with_jobs().await;
    shell.write("order.json", ORDER);
    let script = "cat order.json | rabbitgate publish -q jobs --jsonl --batch 2 --failed again";

    shell.run(script).await.exits(65, "standard input is a JSON document");

    assert_eq!(shell.read("again"), ORDER.as_bytes());
}

#[tokio::test]
async fn no_line_of_a_document_among_good_lines_is_published() {
    let (t, shell) = with_jobs().await;
    shell.write("lines", format!("1\n{ORDER}2\n"));

    let outcome = shell.run("rabbitgate publish -q jobs --jsonl -f lines --failed again").await;

    outcome.exits(1, "line 4: part of a JSON value that spans several lines");
    assert_eq!(t.amqp.drain_bodies("jobs").await, ["1", "2"]);
    assert_eq!(shell.read("again"), ORDER.as_bytes());
}
