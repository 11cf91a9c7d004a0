package config

import (
	"fmt"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/placeholder"
)

// The limits keep parsing quick, and the answers within the stored state.
const (
	maxChecks     = 20
	maxQueryBytes = 16 << 10
)

func (s setting) readChecks() []Check {
	entries := s.items("this is not a list of checks", "start each check with a dash, as in `- {name: monitor, http: {url: ...}}`")
	if len(entries) > maxChecks {
		s.refuse(fmt.Sprintf("there are %d checks, and the limit is %d", len(entries), maxChecks), "join queries with `or`")
		return nil
	}
	var checks []Check
	for _, entry := range entries {
		check := Check{Interval: metav1.Duration{Duration: time.Minute}, Timeout: metav1.Duration{Duration: 10 * time.Second}}
		switch read := entry.readWhole(fields{
			"name":       func(s setting) { check.Name = s.checkName() },
			"interval":   duration(&check.Interval, time.Second),
			"timeout":    duration(&check.Timeout, time.Second),
			"prometheus": func(s setting) { s.readPrometheus(&check.Prometheus) },
			"http":       func(s setting) { s.readHTTP(&check.HTTP) },
		}); {
		case !read:
		case check.Name == "":
			entry.refuse("this check has no name", "add one, such as `name: errors`")
		case entry.has("prometheus") == entry.has("http"):
			entry.refuse("a check needs exactly one of prometheus and http", "write one check for each")
		case slices.ContainsFunc(checks, func(c Check) bool { return c.Name == check.Name }):
			entry.child("name", nil).refuse(fmt.Sprintf("another check is also named %q", check.Name), "rename one of the two")
		}
		checks = append(checks, check)
	}
	return checks
}

func (s setting) checkName() string {
	if len(validation.IsValidLabelValue(s.text())) > 0 {
		s.refuse(fmt.Sprintf("invalid name %q", s.text()), "write up to 63 letters, digits, hyphens, underscores and dots")
	}
	return s.text()
}

func (s setting) readPrometheus(into *PrometheusCheck) {
	switch read := s.readWhole(fields{"url": checkURL(&into.URL), "query": query(&into.Query), "expect": query(&into.Expect)}); {
	case !read:
	case into.URL == "":
		s.refuse("this check has no url", "add that of the Prometheus server, such as http://prometheus.monitoring:9090")
	case into.Query == "":
		s.refuse("this check has no query", "add one that returns a series when something is wrong, as an alert rule does")
	case strings.Contains(into.URL, "/api/v1"):
		s.child("url", nil).refuse("this is the URL of an API, and not that of the server", "remove /api/v1 and what follows it")
	}
}

func (s setting) readHTTP(into *HTTPCheck) {
	if s.readWhole(fields{"url": checkURL(&into.URL)}) && into.URL == "" {
		s.refuse("this check has no url", "add one, such as http://checker.monitoring/agent")
	}
}

func checkURL(into *string) func(setting) {
	return func(s setting) {
		*into = strings.TrimSpace(s.text())
		if _, err := placeholder.Example.URL(*into); err != nil {
			s.refuse(err.Cause, err.Fix)
		}
	}
}

func query(into *string) func(setting) {
	return func(s setting) {
		*into = s.text()
		if !s.isText() {
			s.refuse("a query is text", "put it in single quotes, or under `query: |`")
		} else if len(*into) > maxQueryBytes {
			s.refuse(fmt.Sprintf("the query has %d bytes, and the limit is %d", len(*into), maxQueryBytes), "move part of it into a recording rule")
		} else if _, err := placeholder.Example.Query(*into); err != nil {
			s.refuse(err.Cause, err.Fix)
		}
	}
}
