//! The speed-ups as a bar chart.

use std::error::Error;
use std::path::Path;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

const LABEL_WIDTH: i32 = 380;
const BAR_WIDTH: f64 = 400.0;
const LINE_HEIGHT: i32 = 26;
const TOP: i32 = 44;

pub fn draw(path: &Path, speedups: &[(String, f64)]) -> Result<(), Box<dyn Error>> {
    let bottom = TOP + LINE_HEIGHT * speedups.len() as i32;
    let area = SVGBackend::new(path, (860, bottom as u32 + 30)).into_drawing_area();
    let fastest = speedups.iter().map(|(_, speed)| *speed).fold(1.0, f64::max);
    let x_of = |speed: f64| LABEL_WIDTH + (BAR_WIDTH * speed / fastest) as i32;
    let text = |anchor| TextStyle::from(("sans-serif", 16)).pos(Pos::new(anchor, VPos::Center));

    area.fill(&WHITE)?;
    area.draw_text("Speed against stock PostgreSQL", &text(HPos::Left), (LABEL_WIDTH, TOP / 2))?;
    for ((title, speed), y) in
        speedups.iter().zip((TOP + LINE_HEIGHT / 2..).step_by(LINE_HEIGHT as usize))
    {
        area.draw_text(title, &text(HPos::Right), (LABEL_WIDTH - 10, y))?;
        area.draw(&Rectangle::new(
            [(LABEL_WIDTH, y - 9), (x_of(*speed), y + 9)],
            RGBColor(51, 103, 145).filled(),
        ))?;
        area.draw_text(&format!("{speed:.1}x"), &text(HPos::Left), (x_of(*speed) + 8, y))?;
    }
    area.draw(&PathElement::new(
        [(x_of(1.0), TOP), (x_of(1.0), bottom)],
        RGBColor(230, 140, 30).stroke_width(2),
    ))?;
    area.draw_text("stock", &text(HPos::Center), (x_of(1.0), bottom + 14))?;
    Ok(area.present()?)
}
