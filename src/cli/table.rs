//! Listings, as aligned columns or as JSON Lines.

use std::array;

use clap::{Args, ValueEnum};
use serde_json::Value;

use super::{error::Result, safe_text::safe_line, terminal};

#[derive(Args)]
pub struct Table {
    /// How to write the listing
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    Jsonl,
}

impl Table {
    pub fn print<const N: usize>(&self, columns: [&str; N], rows: Vec<[Value; N]>) -> Result<()> {
        terminal::print(match self.format {
            Format::Table => aligned(columns, rows),
            Format::Jsonl => {
                rows.into_iter().map(|row| object(columns, row).to_string() + "\n").collect()
            }
        })
    }
}

fn object<const N: usize>(columns: [&str; N], row: [Value; N]) -> Value {
    Value::Object(columns.into_iter().map(str::to_owned).zip(row).collect())
}

fn aligned<const N: usize>(columns: [&str; N], rows: Vec<[Value; N]>) -> String {
    let mut lines = vec![columns.map(str::to_uppercase)];
    lines.extend(rows.into_iter().map(|row| row.map(cell)));
    let widths: [usize; N] = array::from_fn(|column| {
        lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0)
    });
    let mut text = String::new();
    for line in lines {
        let mut padded = String::new();
        for (cell, width) in line.iter().zip(widths) {
            padded += cell;
            padded += &" ".repeat(width + 2 - cell.chars().count());
        }
        text += padded.trim_end();
        text.push('\n');
    }
    text
}

fn cell(value: Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::Object(fields) if fields.is_empty() => "-".into(),
        Value::String(text) if text.is_empty() => "\"\"".into(),
        Value::String(text) => safe_line(&text),
        other => safe_line(&other.to_string()),
    }
}
