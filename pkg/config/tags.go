package config

// This file finds values that start with an unquoted !. YAML takes that for
// the start of a tag and drops it, so `! spot` would come to mean its opposite.

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	yamlv3 "go.yaml.in/yaml/v3"
)

// standIn is a private-use character, which means nothing to YAML.
const standIn = "\ue000"

// exclamation matches each !, except that it takes one of YAML's own tags whole.
var exclamation = regexp.MustCompile(`!!(?:str|int|float|bool|null|binary|timestamp|seq|map|merge)\s|!<tag:yaml\.org,2002:\w+>|!`)

func tagProblem(doc Document, line int) Problem {
	return Problem{Key: doc.key, Line: line, Cause: "YAML drops a word that starts with !", Mend: "put the value in quotes, with the ! inside them"}
}

// refuseTags is for settings that have a selector or a condition, and reports whether they have a tag too. An
// alias can bring one from anywhere in the file. In other settings, a tag inverts nothing.
func (s setting) refuseTags() bool {
	tags := tagProblems(s.doc)
	if len(tags) > 0 && !slices.Contains(s.r.problems, tags[0]) {
		s.r.problems = append(s.r.problems, tags...)
	}
	return len(tags) > 0
}

// tagProblems is for a document that parses.
func tagProblems(doc Document) []Problem {
	if json.Valid(doc.text) {
		return nil
	}
	problems, err := findTags(doc)
	// Only in a tag can the stand-in break the syntax, as it does before a map.
	if err != nil {
		problem := tagProblem(doc, syntaxProblem(doc, err).Line)
		problem.Mend = "remove the ! on this line or just above it"
		return []Problem{problem}
	}
	return problems
}

// findTags parses the document with a stand-in for each !, as the parser keeps no trace of some tags and fails on others.
func findTags(doc Document) ([]Problem, error) {
	tree, err := parseTree(exclamation.ReplaceAllFunc(doc.text, func(match []byte) []byte {
		if string(match) == "!" {
			return []byte(standIn)
		}
		return match
	}))
	if err != nil {
		return nil, err
	}
	return tagsUnder(doc, tree), nil
}

func tagsUnder(doc Document, node *yamlv3.Node) []Problem {
	var problems []Problem
	if unquoted := node.Style&^yamlv3.TaggedStyle == 0; unquoted && strings.HasPrefix(node.Value, standIn) {
		problems = append(problems, tagProblem(doc, doc.offset+node.Line))
	}
	for _, child := range node.Content {
		problems = append(problems, tagsUnder(doc, child)...)
	}
	return problems
}
