//! Lays out a page for a terminal. Everything passes through here, and is made harmless on the way.

use std::fmt::Write as _;

use anstyle::Style;
use textwrap::{Options, WordSeparator, WordSplitter, core::display_width};

use super::{
    PLAIN,
    page::{Block, Cell, Page},
};
use crate::words::printable;

/// Where the text of a labelled paragraph starts.
const MARGIN: usize = 10;

pub fn render(page: &Page, width: usize) -> String {
    let mut terminal = Terminal { text: String::new(), width };
    for block in &page.blocks {
        match block {
            Block::Gap => terminal.text.push('\n'),
            Block::Line(cells) => terminal.line(cells),
            Block::Paragraph { style, label, text } => terminal.paragraph(*style, label, text),
            Block::Command(command) => terminal.command(command),
            Block::Columns(rows) => terminal.columns(&rows.iter().collect::<Vec<_>>()),
            Block::Path(rows) => terminal.columns(&rows.iter().map(|row| &row.cells).collect::<Vec<_>>()),
        }
    }
    terminal.text
}

struct Terminal {
    text: String,
    width: usize,
}

impl Terminal {
    fn line(&mut self, cells: &[Cell]) {
        let mut line = String::new();
        for (style, text) in cells.iter().filter(|(_, text)| !text.is_empty()) {
            let _ = write!(line, "{style}{}{style:#}", printable(text));
        }
        self.text += line.trim_end();
        self.text.push('\n');
    }

    /// Wrapped at spaces only, so that addresses and flags stay whole.
    fn paragraph(&mut self, style: Style, label: &str, text: &str) {
        let options = Options::new(self.width - MARGIN)
            .word_separator(WordSeparator::AsciiSpace)
            .word_splitter(WordSplitter::NoHyphenation)
            .break_words(false);
        let (bullet, text) = text.strip_prefix("- ").map_or(("", text), |text| ("- ", text));
        let options = options.initial_indent(bullet).subsequent_indent(&"  "[..bullet.len()]);
        for (index, line) in textwrap::wrap(&printable(text), options).into_iter().enumerate() {
            let label = if index == 0 { label } else { "" };
            self.line(&[
                (style, label.to_owned()),
                (PLAIN, format!("{}{line}", " ".repeat(MARGIN.saturating_sub(label.len()).max(1)))),
            ]);
        }
    }

    /// Never wrapped, so that it can be copied.
    fn command(&mut self, command: &str) {
        self.line(&[(PLAIN, " ".repeat(MARGIN + 2)), (crate::report::STRONG, command.to_owned())]);
    }

    fn columns(&mut self, rows: &[&Vec<Cell>]) {
        let width = |cell: &Cell| display_width(&printable(&cell.1));
        let column_width = |column: usize| {
            rows.iter().filter(|row| column + 1 < row.len()).map(|row| width(&row[column])).max().unwrap_or(0)
        };
        let widths: Vec<usize> =
            (0..rows.iter().map(|row| row.len()).max().unwrap_or(0)).map(column_width).collect();
        for row in rows {
            let padded = row.iter().zip(&widths).flat_map(|(cell, full)| {
                [cell.clone(), (PLAIN, " ".repeat(full.saturating_sub(width(cell)) + 2))]
            });
            self.line(&[(PLAIN, "  ".to_owned())].into_iter().chain(padded).collect::<Vec<_>>());
        }
    }
}
