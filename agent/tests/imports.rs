//! Imports point one way: down the layers, never from one feature to another, and never in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::Visit;
use syn::{ItemMod, ItemUse, UseTree};

/// A module's path from the crate's root.
type Module = Vec<String>;
type Imports = BTreeMap<Module, BTreeSet<Module>>;

/// From the top down. The two in one layer may not import each other.
const LAYERS: &[&[&str]] = &[
    &["main"],
    &["cli", "agent"],
    &["features", "commands"],
    &["flows"],
    &["declaration"],
    &["sources"],
    &["runtime"],
    &["options"],
];

/// Collects every path in one file, as a path from the crate's root.
struct Paths {
    module: Module,
    found: Vec<Module>,
}

impl Paths {
    fn note(&mut self, segments: Vec<String>) {
        let mut path = self.module.clone();
        for segment in segments {
            match &*segment {
                "crate" => path.clear(),
                "super" => drop(path.pop()),
                "self" => {}
                _ => path.push(segment),
            }
        }
        self.found.push(path);
    }

    fn note_tree(&mut self, prefix: Vec<String>, tree: &UseTree) {
        let with = |name: &syn::Ident| [prefix.clone(), vec![name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.note_tree(with(&path.ident), &path.tree),
            UseTree::Name(name) => self.note(with(&name.ident)),
            UseTree::Rename(rename) => self.note(with(&rename.ident)),
            UseTree::Glob(_) => self.note(prefix),
            UseTree::Group(group) => group.items.iter().for_each(|tree| self.note_tree(prefix.clone(), tree)),
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.note_tree(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.note(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        syn::visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        self.module.push(item.ident.to_string());
        syn::visit::visit_item_mod(self, item);
        self.module.pop();
    }
}

/// For each file, the other files whose items it names. `sources` has each file's path and text.
fn imports<'a>(sources: impl IntoIterator<Item = (&'a str, &'a str)>) -> Imports {
    let module = |file: &str| -> Module {
        file.trim_end_matches(".rs").split('/').filter(|part| !["mod", "main"].contains(part)).map(Into::into).collect()
    };
    let files: BTreeMap<_, _> = sources.into_iter().map(|(file, text)| (module(file), text)).collect();
    let file_of =
        |path: Module| (0..=path.len()).rev().map(|length| path[..length].to_vec()).find(|it| files.contains_key(it));
    let imported = |(module, text): (&Module, &&str)| {
        let mut paths = Paths { module: module.clone(), found: Vec::new() };
        paths.visit_file(&syn::parse_file(text).unwrap());
        (module.clone(), paths.found.into_iter().filter_map(file_of).filter(|other| other != module).collect())
    };
    files.iter().map(imported).collect()
}

fn faults(mut imports: Imports) -> Vec<String> {
    let layer = |module: &Module| {
        LAYERS.iter().position(|layer| layer.contains(&module.first().map_or("main", |it| it))).unwrap()
    };
    let mut faults = Vec::new();
    for (from, to) in imports.iter().flat_map(|(from, all)| all.iter().map(move |to| (from, to))) {
        let is_another_feature =
            from.len() > 1 && from[0] == "features" && to.first() == from.first() && to.get(1) != from.get(1);
        if is_another_feature || from.first() != to.first() && layer(to) <= layer(from) {
            faults.push(format!("{} imports {}", from.join("::"), to.join("::")));
        }
    }
    // A file is in no circle if it imports nothing that is left, or if nothing that is left imports it.
    let is_free = |imports: &Imports, file: &Module| {
        imports[file].iter().all(|it| !imports.contains_key(it)) || imports.values().all(|all| !all.contains(file))
    };
    while let Some(file) = imports.keys().find(|file| is_free(&imports, file)).cloned() {
        imports.remove(&file);
    }
    faults.extend(imports.keys().map(|file| format!("{} is in a circle", file.join("::"))));
    faults
}

#[test]
fn the_agents_imports_point_one_way() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files = glob::glob(&format!("{}/**/*.rs", root.display())).unwrap().map(Result::unwrap);
    let sources: Vec<_> = files
        .map(|it| (it.strip_prefix(&root).unwrap().display().to_string(), std::fs::read_to_string(it).unwrap()))
        .collect();
    let imports = imports(sources.iter().map(|(file, text)| (&**file, &**text)));
    assert!(imports.values().flatten().count() > sources.len(), "the imports were not found");
    assert_eq!(faults(imports), [""; 0]);
}

#[test]
fn each_kind_of_fault_is_found() {
    let sources = [
        ("features/a/mod.rs", "mod child; fn f() { child::g() }"),
        ("features/a/child.rs", "use super::f;"),
        ("features/b.rs", "use crate::{options::X, features::a::f};"),
        ("options.rs", ""),
        ("runtime.rs", "fn f(_: Vec<crate::features::b::B>) {}"),
    ];
    let expected = [
        "features::b imports features::a",
        "runtime imports features::b",
        "features::a is in a circle",
        "features::a::child is in a circle",
    ];
    assert_eq!(faults(imports(sources)), expected);
}
