//! Draws a VM's history as an SVG image. The dashboard's style sheet replaces the colours.

use plotters::prelude::*;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::Sample;

const HEIGHT: u32 = 180;
const COLOURS: [RGBColor; 2] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0)];
/// A line is broken where two samples are further apart than this, as they are while a VM is stopped.
const MAX_GAP_S: f64 = 10.0;

/// Returns a sample's value on one line of a chart.
type Line = fn(&Sample) -> f64;

/// What a chart shows.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Chart {
    /// The stall time, in percent.
    Stall,
    /// The working set and the cache, in MiB.
    Memory,
}

/// Returns the text of an image of `samples`, which are in the order of their times.
pub(super) fn draw(chart: Chart, samples: &[Sample], width: Option<u32>) -> String {
    let (lines, least_top): (&[Line], _) = match chart {
        Chart::Stall => (&[|sample| sample.stall_percent], 5.0),
        Chart::Memory => (
            &[|sample| sample.working_set_mib as f64, |sample| sample.current_cache_mib as f64],
            8.0,
        ),
    };
    let top = lines.iter().flat_map(|value| samples.iter().map(value)).fold(least_top, f64::max);
    let span_s = samples.first().map_or(0.0, |oldest| oldest.age_s).max(60.0);
    let mut svg = String::new();
    let mut render = || -> Result<(), Box<dyn std::error::Error>> {
        let width = width.unwrap_or(640).clamp(200, 2000);
        let area = SVGBackend::with_string(&mut svg, (width, HEIGHT)).into_drawing_area();
        let mut builder = ChartBuilder::on(&area);
        builder.margin(8).margin_right(18).x_label_area_size(20).y_label_area_size(44);
        let mut plot = builder.build_cartesian_2d(-span_s..0.0, 0.0..1.1 * top)?;
        let age = |time: &f64| match -time.round() {
            ..1.0 => "now".to_owned(),
            seconds => format!("\u{2212}{}:{:02}", (seconds / 60.0).floor(), seconds % 60.0),
        };
        let mut mesh = plot.configure_mesh();
        mesh.x_labels(width as usize / 80)
            .y_labels(5)
            .max_light_lines(0)
            .label_style(("sans-serif", 15));
        mesh.x_label_formatter(&age).y_label_formatter(&|value| format!("{value:.0}")).draw()?;
        for (value, colour) in lines.iter().zip(COLOURS) {
            for part in samples.chunk_by(|earlier, later| earlier.age_s - later.age_s < MAX_GAP_S) {
                let points = part.iter().map(|sample| (-sample.age_s, value(sample)));
                plot.draw_series(LineSeries::new(points, colour.stroke_width(2)))?;
            }
        }
        Ok(area.present()?)
    };
    render().expect("drawing into a string cannot fail");
    svg
}
