// Package testprometheus runs a real Prometheus on loopback, for tests.
package testprometheus

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var listening = regexp.MustCompile(`msg="Listening on" .*address=(\S+)`)

// Start returns the URL of a Prometheus that scrapes what metrics returns, several times
// a second. The first scrape takes a few seconds. Without the program, the test is skipped.
func Start(t testing.TB, metrics func() string) (url string) {
	t.Helper()
	if _, err := exec.LookPath("prometheus"); err != nil && os.Getenv("CI") != "" {
		t.Fatal("CI must have prometheus on PATH")
	} else if err != nil {
		t.Skip("prometheus is not on PATH")
	}
	exporter := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain; version=0.0.4")
		_, _ = io.WriteString(w, metrics()) // the next scrape tries again
	}))
	t.Cleanup(exporter.Close)
	dir := t.TempDir()
	settings := fmt.Sprintf("scrape_configs: [{job_name: test, scrape_interval: 250ms, static_configs: [{targets: [%q]}]}]", exporter.Listener.Addr())
	if err := os.WriteFile(filepath.Join(dir, "prometheus.yml"), []byte(settings), 0o600); err != nil {
		t.Fatal(err)
	}
	cmd := exec.CommandContext(t.Context(), "prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0")
	cmd.Dir = dir
	log, err := cmd.StderrPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() }) // it has been killed
	var read strings.Builder
	for lines := bufio.NewScanner(log); lines.Scan(); read.WriteString(lines.Text() + "\n") {
		if address := listening.FindStringSubmatch(lines.Text()); address != nil {
			go func() { _, _ = io.Copy(io.Discard, log) }()
			return "http://" + address[1]
		}
	}
	t.Fatalf("prometheus did not start:\n%s", &read)
	return ""
}
