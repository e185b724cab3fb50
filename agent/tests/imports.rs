//! Imports point one way: down the layers, never from one feature to another, and never in a circle.
//!
//! The layers are the agent's. The rule against circles holds for every crate of the product.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use syn::visit::Visit;
use syn::{ItemMod, ItemUse, UseTree, Visibility};

/// A module's path from the crate's root.
type Module = Vec<String>;
type Imports = BTreeMap<Module, BTreeSet<Module>>;

/// From the top down. The two in one layer may not import each other.
const LAYERS: &[&[&str]] = &[
    &["main"],
    &["cli"],
    &["agent", "controller"],
    &["features", "commands"],
    &["flows"],
    &["declaration"],
    &["sources"],
    &["runtime"],
    &["options"],
];

/// The folders of the workspace in which the product's crates have their roots.
const CRATES: &[&str] =
    &["agent/src", "agent/objects/src", "cni/src", "dataplane/*/src", "ebpf/*/src", "ebpf/*/src/bin/*"];

/// The paths in one file, each from the crate's root.
#[derive(Default)]
struct Paths {
    /// The module that the visitor is in.
    module: Module,
    used: Vec<Module>,
    /// Paths of one segment. Most are local variables.
    bare_names: Vec<Module>,
    reexported: Vec<Module>,
    /// For each name that a `use` makes, the path that it stands for.
    aliases: BTreeMap<Module, Module>,
}

impl Paths {
    fn absolute(&self, segments: &[String]) -> Module {
        let mut path = self.module.clone();
        for segment in segments {
            match segment.as_str() {
                "crate" => path.clear(),
                "super" => drop(path.pop()),
                "self" => {}
                _ => path.push(segment.clone()),
            }
        }
        path
    }

    /// Records the tree's aliases, and returns its paths.
    fn flatten(&mut self, prefix: &[String], tree: &UseTree) -> Vec<Module> {
        let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        let (original, alias) = match tree {
            UseTree::Path(path) => return self.flatten(&with(&path.ident), &path.tree),
            UseTree::Group(group) => return group.items.iter().flat_map(|tree| self.flatten(prefix, tree)).collect(),
            UseTree::Glob(_) => return vec![self.absolute(prefix)],
            UseTree::Name(name) => (&name.ident, &name.ident),
            UseTree::Rename(rename) => (&rename.ident, &rename.rename),
        };
        let path = self.absolute(&with(original));
        if alias != "self" {
            self.aliases.insert(self.absolute(&[alias.to_string()]), path.clone());
        }
        vec![path]
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &ItemUse) {
        let paths = self.flatten(&[], &item.tree);
        match item.vis {
            Visibility::Inherited => self.used.extend(paths),
            _ => self.reexported.extend(paths),
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments: Vec<String> = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
        let absolute = self.absolute(&segments);
        if segments.len() > 1 {
            self.used.push(absolute);
        } else {
            self.bare_names.push(absolute);
        }
        syn::visit::visit_path(self, path);
    }

    /// `pub(in crate::a)` imports nothing.
    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_item_mod(&mut self, item: &ItemMod) {
        self.module.push(item.ident.to_string());
        syn::visit::visit_item_mod(self, item);
        self.module.pop();
    }
}

/// The paths of each file of one crate.
struct Crate(BTreeMap<Module, Paths>);

impl Crate {
    /// `sources` has each file's path and text.
    fn parse<'a>(sources: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let mut files = BTreeMap::new();
        for (file, text) in sources {
            let parts = file.trim_end_matches(".rs").split('/');
            let module: Module = parts.filter(|part| !["mod", "main", "lib"].contains(part)).map(Into::into).collect();
            let mut paths = Paths { module: module.clone(), ..Paths::default() };
            paths.visit_file(&syn::parse_file(text).unwrap());
            files.insert(module, paths);
        }
        Self(files)
    }

    fn read(root: &Path) -> Self {
        let mut sources: Vec<(String, String)> = Vec::new();
        for path in find(&root.join("**/*.rs")) {
            let file = path.strip_prefix(root).unwrap().display().to_string();
            // A binary beside a library is a crate of its own.
            let is_other_crate = file.starts_with("bin/") || file == "main.rs" && root.join("lib.rs").exists();
            if !is_other_crate {
                sources.push((file, std::fs::read_to_string(path).unwrap()));
            }
        }
        Self::parse(sources.iter().map(|(file, text)| (file.as_str(), text.as_str())))
    }

    /// The last file on the path.
    fn file_of(&self, path: &[String]) -> Option<Module> {
        (0..=path.len()).rev().map(|length| path[..length].to_vec()).find(|file| self.0.contains_key(file))
    }

    /// The file that defines the item, at the end of all re-exports.
    fn definition_of(&self, path: &[String]) -> Option<Module> {
        let file = self.file_of(path)?;
        let name = path.get(..=file.len()).unwrap_or_default();
        match self.0[&file].aliases.get(name) {
            Some(target) if !target.starts_with(name) => self.definition_of(&[target, &path[name.len()..]].concat()),
            _ => Some(file),
        }
    }

    /// For each file, the other files that its paths name. A re-export counts as an import.
    fn written_imports(&self) -> Imports {
        self.imports(|paths| paths.used.iter().chain(&paths.reexported).filter_map(|it| self.file_of(it)).collect())
    }

    /// For each file, the other files whose items it uses. A library's files may name each other's items through the
    /// re-exports of their parent.
    fn resolved_imports(&self) -> Imports {
        self.imports(|paths| {
            let aliased = paths.bare_names.iter().filter_map(|name| paths.aliases.get(name));
            paths.used.iter().chain(aliased).filter_map(|path| self.definition_of(path)).collect()
        })
    }

    fn imports(&self, imported: impl Fn(&Paths) -> BTreeSet<Module>) -> Imports {
        let mut imports = Imports::new();
        for (file, paths) in &self.0 {
            let mut others = imported(paths);
            others.remove(file);
            imports.insert(file.clone(), others);
        }
        imports
    }
}

fn find(pattern: &Path) -> Vec<PathBuf> {
    glob::glob(pattern.to_str().unwrap()).unwrap().map(Result::unwrap).collect()
}

fn layer_faults(imports: &Imports) -> Vec<String> {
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
    faults
}

/// Each import that is part of a circle.
fn circles(imports: &Imports) -> Vec<String> {
    let name = |file: &Module| if file.is_empty() { "the root".into() } else { file.join("::") };
    let mut faults = Vec::new();
    for (from, all) in imports {
        for to in all.iter().filter(|to| leads_to(imports, to, from)) {
            faults.push(format!("{} imports {} in a circle", name(from), name(to)));
        }
    }
    faults
}

fn leads_to(imports: &Imports, start: &Module, goal: &Module) -> bool {
    let mut seen = BTreeSet::from([start]);
    let mut pending = vec![start];
    while let Some(file) = pending.pop() {
        pending.extend(imports[file].iter().filter(|&next| seen.insert(next)));
    }
    seen.contains(goal)
}

#[test]
fn the_agents_imports_point_one_way() {
    let imports = Crate::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).written_imports();
    assert!(imports.values().flatten().count() > imports.len(), "the imports were not found");
    assert_eq!([layer_faults(&imports), circles(&imports)].concat(), [""; 0]);
}

#[test]
fn no_crate_has_a_circle() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let mut faults = Vec::new();
    for pattern in CRATES {
        let roots: Vec<PathBuf> = find(&workspace.join(pattern)).into_iter().filter(|it| it.is_dir()).collect();
        assert!(!roots.is_empty(), "{pattern} has no crate");
        for root in roots {
            let folder = root.strip_prefix(workspace).unwrap().display();
            let found = circles(&Crate::read(&root).resolved_imports());
            faults.extend(found.iter().map(|fault| format!("{folder}: {fault}")));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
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
        "features::a imports features::a::child in a circle",
        "features::a::child imports features::a in a circle",
    ];
    let imports = Crate::parse(sources).written_imports();
    assert_eq!([layer_faults(&imports), circles(&imports)].concat(), expected);
}

#[test]
fn a_reexport_neither_makes_a_circle_nor_hides_one() {
    let sources = [
        ("lib.rs", "pub use a::A; pub use b::Old as B; pub use c::C; pub use d::D; struct Root(D);"),
        ("a.rs", "use crate::{B, C};"),
        ("b.rs", "pub struct Old(super::A);"),
        ("c.rs", "pub struct C;"),
        ("d.rs", "pub struct D(crate::Root);"),
    ];
    let expected = [
        "the root imports d in a circle",
        "a imports b in a circle",
        "b imports a in a circle",
        "d imports the root in a circle",
    ];
    assert_eq!(circles(&Crate::parse(sources).resolved_imports()), expected);
}
