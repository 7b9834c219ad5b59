//! An answer as a list of blocks, which the terminal and the HTML page each lay out in their own way.

use anstyle::Style;

pub type Cell = (Style, String);

pub enum Block {
    Gap,
    Line(Vec<Cell>),
    Paragraph { style: Style, label: String, text: String },
    Command(String),
    Columns(Vec<Vec<Cell>>),
    Path(Vec<PathRow>),
}

pub struct PathRow {
    /// A hop's first is its node.
    pub cells: Vec<Cell>,
    pub role: RowRole,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RowRole {
    Hop,
    /// Where the packet died, or was last seen.
    FailingHop,
    Remark,
}

#[derive(Default)]
pub struct Page {
    pub blocks: Vec<Block>,
}

impl Page {
    /// An empty line, unless there is one already.
    pub fn gap(&mut self) {
        if !matches!(self.blocks.last(), None | Some(Block::Gap))
            && !matches!(self.blocks.last(), Some(Block::Line(cells)) if cells.is_empty())
        {
            self.blocks.push(Block::Gap);
        }
    }

    pub fn line(&mut self, cells: &[Cell]) {
        self.blocks.push(Block::Line(cells.to_vec()));
    }

    pub fn paragraph(&mut self, style: Style, label: &str, text: &str) {
        self.blocks.push(Block::Paragraph { style, label: label.to_owned(), text: text.to_owned() });
    }

    pub fn command(&mut self, command: &str) {
        self.blocks.push(Block::Command(command.to_owned()));
    }

    pub fn columns(&mut self, rows: Vec<Vec<Cell>>) {
        self.blocks.push(Block::Columns(rows));
    }

    pub fn path(&mut self, rows: Vec<PathRow>) {
        self.blocks.push(Block::Path(rows));
    }
}
