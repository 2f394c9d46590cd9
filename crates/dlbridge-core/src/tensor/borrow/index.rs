//! A search tree over the slots of many borrows.

use std::sync::Arc;

use super::hull::Hull;
use super::search::Search;
use super::slot::Slot;
use super::sync::count_step;

/// Up to this many slots are searched one by one, which is faster than sorting them.
const FEW: usize = 48;

/// Slots, and an AA tree of them that is ordered by their lowest byte. Each node has the hull of
/// its subtree, so a search skips the subtrees that it cannot meet.
///
/// A slot enters the tree only when someone searches, so readers pay nothing for it until a writer
/// comes. A borrow ends without a lock, so its node stays until [`Index::sweep`].
#[derive(Default)]
pub(super) struct Index {
    slots: Vec<Arc<Slot>>,
    /// The nodes of the first so many slots.
    nodes: Vec<Node>,
    root: Link,
}

/// A position in both `slots` and `nodes`.
type Link = Option<usize>;

#[derive(Default)]
struct Node {
    start: u128,
    /// It is `None` once the borrow is known to have ended.
    own: Option<Hull>,
    subtree: Option<Hull>,
    left: Link,
    right: Link,
    level: u8,
}

impl Index {
    #[inline(always)]
    pub fn slots(&self) -> &[Arc<Slot>] {
        &self.slots
    }

    pub fn push(&mut self, slot: Arc<Slot>) {
        self.slots.push(slot);
    }

    /// Hands over the slots whose borrows have ended.
    pub fn sweep(&mut self, ended: impl FnMut(Arc<Slot>)) {
        let before = self.slots.len();
        let has_ended = |slot: &mut Arc<Slot>| {
            count_step();
            slot.is_free()
        };
        self.slots.extract_if(.., has_ended).for_each(ended);
        if self.slots.len() < before {
            self.root = None;
            self.nodes = Vec::new();
            self.slots.shrink_to(4 * self.slots.len().max(FEW));
        }
    }

    /// Whether any of the live borrows shares a byte with that of `search`.
    #[inline]
    pub fn has_hit(&mut self, search: &mut Search<'_>) -> bool {
        !self.slots.is_empty() && self.search_all(search)
    }

    fn search_all(&mut self, search: &mut Search<'_>) -> bool {
        if self.slots.len() - self.nodes.len() > FEW {
            (self.nodes.len()..self.slots.len()).for_each(|slot| self.add_node(slot));
        }
        let mut unsorted = self.slots[self.nodes.len()..].iter().inspect(|_| count_step());
        unsorted.any(|slot| !slot.is_free() && hits(slot, search))
            || self.root.is_some()
                && self.search(self.root, &Hull::of(search.footprint), search) == Found::Hit
    }

    fn search(&mut self, link: Link, wanted: &Hull, search: &mut Search<'_>) -> Found {
        let Some(at) = link else { return Found::Nothing };
        count_step();
        let Node { subtree: Some(subtree), left, right, .. } = &self.nodes[at] else {
            return Found::Nothing;
        };
        if !subtree.may_meet(wanted) {
            search.avoid(&subtree.span);
            return Found::Nothing;
        }
        let children = [*left, *right];
        let mut found = self.search_node(at, wanted, search);
        for child in children {
            if found != Found::Hit {
                found = found.max(self.search(child, wanted, search));
            }
        }
        // Shrinking the hulls keeps later searches from coming to the same ended borrows again.
        if found != Found::Nothing {
            self.update_hull(at);
        }
        found
    }

    fn search_node(&mut self, at: usize, wanted: &Hull, search: &mut Search<'_>) -> Found {
        let Some(own) = &self.nodes[at].own else { return Found::Nothing };
        if !own.may_meet(wanted) {
            search.avoid(&own.span);
            return Found::Nothing;
        }
        match self.slots[at].footprint(true) {
            Some(other) if search.hits(&other) => Found::Hit,
            Some(_) => Found::Nothing,
            None => {
                self.nodes[at].own = None;
                Found::Ended
            }
        }
    }

    fn add_node(&mut self, slot: usize) {
        let Some(footprint) = self.slots[slot].footprint(true) else {
            return self.nodes.push(Node::default());
        };
        let hull = Hull::of(&footprint);
        let (start, own, subtree) = (hull.span.start, Some(hull.clone()), Some(hull));
        self.nodes.push(Node { start, own, subtree, left: None, right: None, level: 1 });
        self.root = Some(self.insert(self.root, slot));
    }

    /// Puts the node `new` into a subtree, and returns the subtree's new root.
    fn insert(&mut self, link: Link, new: usize) -> usize {
        let Some(at) = link else { return new };
        count_step();
        if self.nodes[new].start < self.nodes[at].start {
            self.nodes[at].left = Some(self.insert(self.nodes[at].left, new));
        } else {
            self.nodes[at].right = Some(self.insert(self.nodes[at].right, new));
        }
        let skewed = self.skew(at);
        let root = self.split(skewed);
        self.update_hull(root);
        root
    }

    /// Rotates right if the left child is on the node's own level.
    fn skew(&mut self, at: usize) -> usize {
        let Some(left) = self.on_level_of(at, self.nodes[at].left) else { return at };
        self.nodes[at].left = self.nodes[left].right.replace(at);
        self.update_hull(at);
        left
    }

    /// Rotates left if two nodes to the right are on the node's own level, and raises the middle.
    fn split(&mut self, at: usize) -> usize {
        let has_third = |&right: &usize| self.on_level_of(at, self.nodes[right].right).is_some();
        let Some(right) = self.nodes[at].right.filter(has_third) else { return at };
        self.nodes[at].right = self.nodes[right].left.replace(at);
        self.nodes[right].level += 1;
        self.update_hull(at);
        right
    }

    fn on_level_of(&self, at: usize, link: Link) -> Link {
        link.filter(|&other| self.nodes[other].level == self.nodes[at].level)
    }

    fn update_hull(&mut self, at: usize) {
        let Node { own, left, right, .. } = &self.nodes[at];
        let subtree_of = |link: &Link| self.nodes[(*link)?].subtree.as_ref();
        let mut parts = [subtree_of(left), own.as_ref(), subtree_of(right)].into_iter().flatten();
        let hull = parts.next().map(|first| parts.fold(first.clone(), |all, part| all.union(part)));
        self.nodes[at].subtree = hull;
    }
}

/// The bounds of an index's slot do not change, so they can be read without more ado.
#[inline]
fn hits(slot: &Slot, search: &mut Search<'_>) -> bool {
    let bounds = slot.bounds();
    if !bounds.intersects(&search.footprint.bounds) {
        search.avoid(&bounds.span());
        return false;
    }
    slot.footprint(true).is_some_and(|other| search.hits(&other))
}

/// The outcome of searching a subtree. The later outcomes outweigh the earlier.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Found {
    Nothing,
    /// No hit, but a borrow that has ended.
    Ended,
    Hit,
}
