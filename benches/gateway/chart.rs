//! The ratios as an SVG bar chart. It has no background, and mid-tones that suit light and dark pages.

use crate::row::Row;

const INK: &str = "#768390";
const CLASSIC: &str = "#3b82f6";
const QUORUM: &str = "#e07b00";

const WIDTH: f64 = 720.0;
const LEFT: f64 = 160.0;
const LONGEST_BAR: f64 = 490.0;
const TOP: f64 = 56.0;
const BAR: f64 = 14.0;
const BAR_PITCH: f64 = 17.0;
const GROUP_GAP: f64 = 12.0;

pub fn draw(rows: &[&Row]) -> String {
    let reach = |row: &Row| row.ratio.max(row.target.unwrap_or_default());
    let largest = rows.iter().copied().map(reach).fold(1.0, f64::max);
    let x = |ratio: f64| LEFT + ratio / largest * LONGEST_BAR;

    let mut shapes = legend();
    let mut y = TOP;
    for group in rows.chunk_by(|a, b| a.workload == b.workload) {
        let middle = y + group.len() as f64 * BAR_PITCH / 2.0;
        shapes += &text(LEFT - 10.0, middle + 3.0, "end", group[0].workload);
        for &row in group {
            let colour = if row.queue_type == "quorum" { QUORUM } else { CLASSIC };
            shapes += &rectangle(LEFT, y, x(row.ratio) - LEFT, BAR, colour);
            shapes.extend(row.target.map(|target| target_mark(x(target), y)));
            shapes += &text(WIDTH - 20.0, y + 12.0, "end", &format!("{:.2}", row.ratio));
            y += BAR_PITCH;
        }
        y += GROUP_GAP;
    }
    shapes += &format!(
        "<path d=\"M{:.1} {}V{y}\" stroke=\"{INK}\" stroke-dasharray=\"3 3\"/>\n",
        x(1.0),
        TOP - 8.0
    );
    shapes += &text(x(1.0), y + 16.0, "middle", "direct client = 1");

    let height = y + 28.0;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" viewBox=\"0 0 {WIDTH} {height}\" \
         role=\"img\" font-family=\"system-ui, sans-serif\" font-size=\"13\" fill=\"{INK}\">\n\
         <title>The gateway's rate as a share of a direct client's</title>\n{shapes}</svg>\n"
    )
}

fn legend() -> String {
    [
        text(LEFT, 16.0, "start", "Messages a second, gateway ÷ direct client, 1 KiB"),
        rectangle(LEFT, 26.0, BAR, BAR, CLASSIC),
        text(LEFT + 20.0, 38.0, "start", "classic"),
        rectangle(LEFT + 90.0, 26.0, BAR, BAR, QUORUM),
        text(LEFT + 110.0, 38.0, "start", "quorum"),
        target_mark(LEFT + 190.0, 26.0),
        text(LEFT + 200.0, 38.0, "start", "target"),
    ]
    .concat()
}

/// Light with a dark rim, to show on a bar and on either page.
fn target_mark(x: f64, y: f64) -> String {
    rectangle(x - 2.0, y - 1.0, 4.0, BAR + 2.0, "#444c56")
        + rectangle(x - 1.0, y, 2.0, BAR, "#f0f3f6").as_str()
}

fn rectangle(x: f64, y: f64, width: f64, height: f64, colour: &str) -> String {
    format!(
        "<rect x=\"{x:.1}\" y=\"{y}\" width=\"{width:.1}\" height=\"{height}\" fill=\"{colour}\"/>\n"
    )
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y}\" text-anchor=\"{anchor}\">{words}</text>\n")
}
