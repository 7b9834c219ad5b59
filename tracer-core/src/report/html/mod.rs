//! The answer as one page that needs nothing else. It has no script, and maud escapes all text.

mod picture;

use anstyle::Style;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{
    BAD, FAINT, GOOD, STRONG, UNSURE,
    page::{Block, Cell, Page},
};
use crate::words::printable;

pub fn render(page: &Page) -> String {
    let heading = page
        .blocks
        .first()
        .and_then(|block| if let Block::Line(cells) = block { cells.split_first() } else { None });
    let title = heading.map(|((_, title), _)| printable(title)).unwrap_or_default();
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "nettrace: " (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { (title) }
                @if let Some((_, about)) = heading { p { (spans(about)) } }
                @for each in page.blocks.iter().skip(1) { (block(each)) }
            }
        }
    };
    document.into_string()
}

fn class(style: Style) -> Option<&'static str> {
    let classes = [
        (BAD, "bad"),
        (GOOD, "good"),
        (GOOD.bold(), "good"),
        (UNSURE, "unsure"),
        (STRONG, "strong"),
        (FAINT, "faint"),
    ];
    classes.into_iter().find(|(each, _)| *each == style).map(|(_, class)| class)
}

fn spans(cells: &[Cell]) -> Markup {
    html! { @for (style, text) in cells { span class=[class(*style)] { (printable(text)) } } }
}

fn block(block: &Block) -> Markup {
    html! {
        @match block {
            Block::Gap => div.gap {},
            Block::Line(cells) => p { (spans(cells)) },
            Block::Paragraph { style, label, text } => div.labelled { b class=[class(*style)] { (label) } p { (printable(text)) } },
            Block::Command(command) => div.labelled { b {} pre { (printable(command)) } },
            Block::Columns(rows) => div.wide {
                table {
                    @for (index, row) in rows.iter().enumerate() {
                        tr {
                            @for (style, text) in row {
                                @if index == 0 { th { (printable(text)) } } @else { td class=[class(*style)] { (printable(text)) } }
                            }
                        }
                    }
                }
            },
            Block::Path(rows) => div.wide { (picture::draw(rows)) },
        }
    }
}
