//! Turns a console's output into lines of styled text, with asciinema's terminal emulator. So the dashboard
//! shows a terminal, and no escape sequence of a guest ever reaches a browser.

use avt::ansi::Function;
use avt::{Color, Parser, Pen, Rgb, Row, Terminal};
use serde::Serialize;
use utoipa::ToSchema;

/// The size that Linux assumes for a serial console.
const COLUMNS: u16 = 80;
const ROWS: usize = 24;
const SCROLLBACK: usize = 500;

/// The first 16 colours, all of which can be read on the dashboard's dark terminal, apart from black.
const PALETTE: [u32; 16] = [
    0x16_181d, 0xff_8a80, 0x7e_d491, 0xe5_c07b, 0x82_b1ff, 0xe0_9cf0, 0x67_d4dd, 0xd8_dadf,
    0x9a_a0aa, 0xff_ab9f, 0xa5_e8b3, 0xf5_dc9c, 0xab_cbff, 0xee_c0f8, 0x9b_e8ee, 0xff_ffff,
];

/// Characters of one line that look alike.
#[derive(Debug, PartialEq, Serialize, ToSchema)]
pub(crate) struct Span {
    text: String,
    #[serde(flatten)]
    style: Style,
}

#[derive(Debug, PartialEq, Serialize, ToSchema)]
struct Style {
    /// A colour for CSS.
    #[serde(skip_serializing_if = "Option::is_none")]
    foreground: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    background: Option<String>,
    /// Any of `bold`, `underline`, `inverse` and `cursor`, separated by spaces.
    #[serde(skip_serializing_if = "String::is_empty")]
    marks: String,
}

/// What a terminal shows.
#[derive(Debug, Serialize, ToSchema)]
pub(crate) struct Screen {
    /// The scrollback, and then the 24 lines of the screen.
    lines: Vec<Vec<Span>>,
    /// Whether the guest wants the arrow keys in their application mode.
    application_keys: bool,
    /// The position in the output up to which it is shown.
    end: u64,
}

/// Returns `colour` for CSS. Beyond the palette come xterm's cube of 216 colours, and its 24 greys.
fn css(colour: Color) -> String {
    let level = |step: u8| if step == 0 { 0 } else { 55 + 40 * step };
    let [r, g, b] = match colour {
        Color::Indexed(index @ ..16) => return format!("#{:06x}", PALETTE[usize::from(index)]),
        Color::Indexed(index @ 232..) => [8 + 10 * (index - 232); 3],
        Color::Indexed(index) => [36, 6, 1].map(|unit| level((index - 16) / unit % 6)),
        Color::RGB(Rgb { r, g, b }) => [r, g, b],
    };
    format!("#{r:02x}{g:02x}{b:02x}")
}

fn style(pen: &Pen, is_cursor: bool) -> Style {
    let marks = [
        ("bold", pen.is_bold()),
        ("underline", pen.is_underline()),
        ("inverse", pen.is_inverse()),
        ("cursor", is_cursor),
    ];
    let marks =
        Vec::from_iter(marks.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name))
            .join(" ");
    Style { foreground: pen.foreground().map(css), background: pen.background().map(css), marks }
}

/// Returns the spans of `row`, without its trailing blanks. The `cursor` may be in one of its columns.
fn spans(row: &Row, cursor: Option<usize>) -> Vec<Span> {
    let cells = Vec::from_iter(
        row.cells()
            .iter()
            .enumerate()
            .filter(|(_, cell)| cell.width() > 0)
            .map(|(column, cell)| (cell, Some(column) == cursor)),
    );
    let last = cells.iter().rposition(|(cell, is_cursor)| {
        *is_cursor || cell.char() != ' ' || !cell.pen().is_default()
    });
    let runs = cells[..last.map_or(0, |last| last + 1)]
        .chunk_by(|a, b| (a.0.pen(), a.1) == (b.0.pen(), b.1));
    runs.map(|run| Span {
        text: run.iter().map(|(cell, _)| cell.char()).collect(),
        style: style(run[0].0.pen(), run[0].1),
    })
    .collect()
}

impl Screen {
    /// Returns the screen of a new terminal that has been given `output`, which ends at the position `end`.
    pub(crate) fn replay(output: &[u8], end: u64) -> Self {
        let mut terminal = Terminal::with_scrollback(COLUMNS.into(), ROWS, Some(SCROLLBACK))
            .expect("it has a size");
        // A guest that ends its lines with a line feed alone expects a terminal that adds the return.
        let text = String::from_utf8_lossy(output).replace('\n', "\r\n");
        for function in Parser::new().feed(&text) {
            // One call for each keeps the scrollback within its limit, and no few bytes may fill pages.
            terminal.execute(match function {
                Function::Rep(count) => Function::Rep(count.min(COLUMNS)),
                other => other,
            });
        }
        let (rows, cursor) = (Vec::from_iter(terminal.screen().all_rows()), terminal.cursor());
        let cursor_at = |index| {
            (cursor.visible && index + ROWS == rows.len() + cursor.row).then_some(cursor.col)
        };
        let lines =
            rows.iter().enumerate().map(|(index, row)| spans(row, cursor_at(index))).collect();
        Self { lines, application_keys: terminal.cursor_key_app_mode(), end }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn escape_sequences_move_and_colour_the_text_and_are_not_part_of_it() {
        let screen =
            Screen::replay(b"gone\x1b[2K\r<b>\n\x1b[1;38;5;196mred\x1b[m\x1b]0;title\x07 \xff", 7);
        let second = json!([{ "text": "red", "foreground": "#ff0000", "marks": "bold" }, { "text": " \u{fffd}" }, { "text": " ", "marks": "cursor" }]);
        assert_eq!(json!(screen.lines[..3]), json!([[{ "text": "<b>" }], second, []]));
    }

    #[test]
    fn a_repeated_character_fills_at_most_a_line() {
        assert_eq!(Screen::replay(b"x\x1b[65535b", 0).lines.len(), ROWS);
    }
}
