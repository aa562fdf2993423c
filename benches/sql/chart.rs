//! The headline speed-ups as a bar chart.

use std::error::Error;
use std::path::Path;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

const LABEL_WIDTH: i32 = 380;
const BAR_WIDTH: f64 = 400.0;
const LINE_HEIGHT: i32 = 26;
const TOP: i32 = 44;

/// Scenarios with their labels.
const APPLICATION: &[(&str, &str)] = &[
    ("values-100", "INSERTs of 100 rows"),
    ("bound-1000", "INSERTs of 1,000 rows"),
    ("upsert-1000", "Upserts of 1,000 rows"),
    ("copy-5000", "COPYs of 5,000 rows"),
    ("orders-insert", "One large INSERT"),
    ("orders-copy", "One large COPY"),
    ("gin-jsonb", "INSERT with a GIN index"),
    ("delete-cascade", "DELETE with a cascade"),
    ("build-indexes", "Index builds"),
    ("restore-orders", "pg_restore"),
];
const WAREHOUSE: &[(&str, &str)] = &[
    ("ctas", "CREATE TABLE AS"),
    ("insert", "INSERT ... SELECT"),
    ("copy", "COPY"),
    ("copy-2-cores", "COPY on two cores"),
    ("copy-indexed", "COPY with three indexes"),
    ("insert-indexed", "INSERT with three indexes"),
    ("insert-foreign-key", "INSERT with a foreign key"),
    ("upsert-update", "Upsert"),
    ("merge", "MERGE"),
    ("update", "UPDATE"),
];

enum Line<'a> {
    Heading(&'a str),
    Bar(&'a str, f64),
}

/// The headline scenarios that have run, or all if none of those has.
fn lines_of(speedups: &[(String, f64)]) -> Vec<Line<'_>> {
    let bar = |&(name, label): &(&str, &'static str)| {
        speedups.iter().find(|it| it.0 == name).map(|it| Line::Bar(label, it.1))
    };
    let mut lines = Vec::new();
    for (heading, scenarios) in
        [("An application's work", APPLICATION), ("A warehouse's work", WAREHOUSE)]
    {
        let mut bars = scenarios.iter().filter_map(bar).peekable();
        lines.extend(bars.peek().map(|_| Line::Heading(heading)));
        lines.extend(bars);
    }
    if lines.is_empty() {
        lines.extend(speedups.iter().map(|(title, speed)| Line::Bar(title, *speed)));
    }
    lines
}

pub fn draw(path: &Path, speedups: &[(String, f64)]) -> Result<(), Box<dyn Error>> {
    let lines = lines_of(speedups);
    let bottom = TOP + LINE_HEIGHT * lines.len() as i32;
    let area = SVGBackend::new(path, (860, bottom as u32 + 30)).into_drawing_area();
    let speed_of = |line: &Line<'_>| if let Line::Bar(_, speed) = line { *speed } else { 0.0 };
    let fastest = lines.iter().map(speed_of).fold(1.0, f64::max);
    let x_of = |speed: f64| LABEL_WIDTH + (BAR_WIDTH * speed / fastest) as i32;
    let styled = |style, anchor| {
        TextStyle::from(("sans-serif", 16, style).into_font()).pos(Pos::new(anchor, VPos::Center))
    };
    let text = |anchor| styled(FontStyle::Normal, anchor);

    area.fill(&WHITE)?;
    area.draw_text("Speed against stock PostgreSQL", &text(HPos::Left), (LABEL_WIDTH, TOP / 2))?;
    for (line, y) in lines.iter().zip((TOP + LINE_HEIGHT / 2..).step_by(LINE_HEIGHT as usize)) {
        let label = (LABEL_WIDTH - 10, y);
        match *line {
            Line::Heading(title) => {
                area.draw_text(title, &styled(FontStyle::Bold, HPos::Right), label)?
            }
            Line::Bar(title, speed) => {
                let corners = [(LABEL_WIDTH, y - 9), (x_of(speed), y + 9)];
                area.draw_text(title, &text(HPos::Right), label)?;
                area.draw(&Rectangle::new(corners, RGBColor(51, 103, 145).filled()))?;
                area.draw_text(&format!("{speed:.1}x"), &text(HPos::Left), (x_of(speed) + 8, y))?;
            }
        }
    }
    area.draw(&PathElement::new(
        [(x_of(1.0), TOP), (x_of(1.0), bottom)],
        RGBColor(230, 140, 30).stroke_width(2),
    ))?;
    area.draw_text("stock", &text(HPos::Center), (x_of(1.0), bottom + 14))?;
    Ok(area.present()?)
}
