//! Matches many selectors against many sets of labels, with bitmaps.

use std::collections::HashMap;

use roaring::{MultiOps, RoaringBitmap};

use crate::directory::{Labels, Requirement, Selector};

/// An index from selectors to the positions of the label sets that they match.
pub(super) struct LabelIndex<'a> {
    all: RoaringBitmap,
    keys: HashMap<&'a str, Key<'a>>,
}

#[derive(Default)]
struct Key<'a> {
    present: RoaringBitmap,
    values: HashMap<&'a str, RoaringBitmap>,
}

impl<'a> LabelIndex<'a> {
    /// Indexes only what `selectors` need. No selector matches a position whose labels are `None`.
    pub fn new(
        selectors: impl Iterator<Item = &'a Selector>,
        labelled: impl Iterator<Item = Option<&'a Labels>>,
    ) -> Self {
        let keys = selectors.flat_map(|selector| &selector.0).map(|it| (&*it.key, Key::default())).collect();
        let mut index = Self { all: RoaringBitmap::new(), keys };
        for (position, labels) in (0..).zip(labelled).filter_map(|(position, labels)| Some((position, labels?))) {
            index.all.insert(position);
            if index.keys.is_empty() {
                continue;
            }
            for (key, value) in labels.pairs() {
                if let Some(Key { present, values }) = index.keys.get_mut(key) {
                    present.insert(position);
                    values.entry(value).or_default().insert(position);
                }
            }
        }
        index
    }

    /// Every position that has labels.
    pub fn all(&self) -> RoaringBitmap {
        self.all.clone()
    }

    pub fn select(&self, selector: &Selector) -> RoaringBitmap {
        self.narrow(self.all.clone(), selector)
    }

    pub fn narrow(&self, mut selected: RoaringBitmap, selector: &Selector) -> RoaringBitmap {
        for Requirement { key, values, wanted } in &selector.0 {
            if selected.is_empty() {
                break;
            }
            let key = &self.keys[&**key];
            let with_value = values.iter().filter_map(|value| key.values.get(&**value)).union();
            let holders = if values.is_empty() { &key.present } else { &with_value };
            if *wanted { selected &= holders } else { selected -= holders }
        }
        selected
    }
}
