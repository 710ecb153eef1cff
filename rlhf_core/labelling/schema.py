"""The tables of `labels.db`: those of format 1, and the steps to each later format.

Column names are part of the stored format. In `batches`, `name` is the recipe's, `votes` is how many votes each item
requires, and `enough` is the share of items that must be done. The view `tallies` has a row for each wanted item:
`voted` counts its votes, and `marked` its votes and skips.
"""

FORMAT = 4
FIRST = """
CREATE TABLE batches (id INTEGER PRIMARY KEY, name TEXT, round INTEGER, purpose TEXT, rubric TEXT, votes INTEGER,
    enough REAL, open INTEGER, UNIQUE (name, round, purpose));
CREATE TABLE items (id INTEGER PRIMARY KEY, batch INTEGER, key TEXT, prompt TEXT, responses TEXT, extra TEXT,
    wanted INTEGER, UNIQUE (batch, key));
CREATE TABLE marks (id INTEGER PRIMARY KEY, item INTEGER, labeller TEXT, ranks TEXT, strength REAL, reason TEXT,
    shown TEXT, time REAL, undone INTEGER DEFAULT 0);
CREATE UNIQUE INDEX one_each ON marks (item, labeller) WHERE NOT undone;
CREATE TABLE leases (labeller TEXT PRIMARY KEY, item INTEGER, until REAL);
CREATE INDEX leased ON leases (item);
CREATE VIEW tallies AS SELECT items.*,
    (SELECT count(ranks) FROM marks WHERE item = items.id AND NOT undone) AS voted,
    (SELECT count(*) FROM marks WHERE item = items.id AND NOT undone) AS marked
    FROM items WHERE wanted
"""
# An exclusion is the recipe's or a lead's. It has a row for each spelling of the name that some mark may have.
_EXCLUSIONS = """
CREATE TABLE exclusions (name TEXT, labeller TEXT, by_lead INTEGER, UNIQUE (name, labeller, by_lead));
CREATE VIEW counted_marks AS SELECT marks.* FROM marks
    WHERE NOT undone AND labeller NOT IN (
        SELECT exclusions.labeller FROM exclusions JOIN batches USING (name) JOIN items ON batch = batches.id
        WHERE items.id = marks.item);
DROP VIEW tallies;
CREATE VIEW tallies AS SELECT items.*,
    (SELECT count(ranks) FROM counted_marks WHERE item = items.id) AS voted,
    (SELECT count(*) FROM counted_marks WHERE item = items.id) AS marked
    FROM items WHERE wanted;
CREATE INDEX by_labeller ON marks (labeller)
"""
# Each mark has the rubric that its person saw, where the empty text stands for none. It is `set_aside` unless that is
# its batch's rubric, or a lead has called the batch's a rewording of it. An item of a test is `superseded` once
# another test has replaced it, and a test is `released` while a lead allows that. A batch is `finished` with its round.
_RUBRICS = """
DROP VIEW tallies;
DROP VIEW counted_marks;
DROP INDEX one_each;
CREATE TABLE rubrics (id INTEGER PRIMARY KEY, text TEXT UNIQUE);
CREATE TABLE rewordings (name TEXT, old INTEGER, new INTEGER, UNIQUE (name, old, new));
CREATE TABLE secrets (purpose TEXT PRIMARY KEY, value TEXT);
ALTER TABLE batches ADD rubric_id INTEGER;
ALTER TABLE batches ADD released INTEGER DEFAULT 0;
ALTER TABLE batches ADD finished INTEGER DEFAULT 0;
UPDATE batches SET finished = NOT open;
ALTER TABLE items ADD second_opinion INTEGER DEFAULT 0;
ALTER TABLE items ADD superseded INTEGER DEFAULT 0;
ALTER TABLE marks ADD rubric_id INTEGER;
ALTER TABLE marks ADD set_aside INTEGER DEFAULT 0;
INSERT INTO rubrics (text) SELECT DISTINCT coalesce(rubric, '') FROM batches;
UPDATE batches SET rubric_id = (SELECT id FROM rubrics WHERE text = coalesce(rubric, ''));
UPDATE marks SET rubric_id = (SELECT rubric_id FROM batches JOIN items ON batch = batches.id WHERE items.id = item);
ALTER TABLE batches DROP rubric;
CREATE UNIQUE INDEX one_each ON marks (item, labeller, rubric_id) WHERE NOT undone;
CREATE VIEW standing_marks AS SELECT * FROM marks WHERE NOT undone AND NOT set_aside;
CREATE VIEW counted_marks AS SELECT marks.* FROM marks
    WHERE NOT undone AND NOT set_aside AND labeller NOT IN (
        SELECT exclusions.labeller FROM exclusions JOIN batches USING (name) JOIN items ON batch = batches.id
        WHERE items.id = marks.item);
CREATE VIEW tallies AS SELECT items.*,
    (SELECT count(ranks) FROM counted_marks WHERE item = items.id) AS voted,
    (SELECT count(*) FROM counted_marks WHERE item = items.id) AS marked
    FROM items WHERE wanted
"""
_TRANSCRIPTS = ""  # the tables are the same, and each of an item's `responses` may be a transcript in place of a text
UPGRADES = [_EXCLUSIONS, _RUBRICS, _TRANSCRIPTS]
